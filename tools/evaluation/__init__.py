"""Paired evaluation: a frozen experiment, its replays, and the gate that judges them."""

"""The fault suite: plants each fault in a real core, and sees what becomes of the answers."""

"""A core whose early start is overturned by the full check, however small its model."""

from engine.core import process
from engine.early.core import Finisher
from graphs.build import early

if __name__ == "__main__":
    early.LEAST_BYTES = 0
    early.EarlyStart._passes_in_full = lambda _: False
    process.main(preparer=Finisher())

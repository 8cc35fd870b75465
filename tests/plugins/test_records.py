from plugins import records
from plugins.cpu import _native


def test_the_native_records_are_laid_out_like_pythons():
    assert _native.record_layouts() == {
        name: (layout.itemsize // 4, records.word_offsets(layout))
        for name, layout in records.RECORDS.items()
    }

"""A row's seed follows its identity."""

from mtp_jax.cli.data_flags import data_file
from mtp_jax.records.rows import RowOptions, read_rows


def test_rows_with_one_id_get_other_seeds_and_keep_them_when_reordered(tmp_path):
    def seeds(ids):
        file = tmp_path / "in.jsonl"
        file.write_text("".join(f'{{"id": "{x}", "prompt": "p"}}\n' for x in ids))
        with data_file(file, None, None) as layout:
            return [row.seed for row in read_rows(layout, RowOptions())]

    first, again, other = seeds("aab")
    assert len({first, again, other}) == 3
    assert seeds("baa") == [other, first, again]

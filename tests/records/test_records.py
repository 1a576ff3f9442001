"""The reader of data files: every format gives the same rows, however it was saved."""

import csv
import gzip
import io
import json
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtp_jax.cli.data_flags import data_file
from mtp_jax.errors import InputError
from mtp_jax.records import json_values, source
from mtp_jax.records.prompts import read_prompt
from mtp_jax.records.rows import RowOptions, read_rows, survey

ROWS = [
    {"id": "a", "prompt": 'Say "é",\nthen stop; or not', "temperature": 0.5, "max_tokens": 3},
    {"id": "b", "prompt": "[x]", "temperature": None, "max_tokens": None},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt,temperature,max_tokens\na,"Say ""é"",\nthen stop; or not",0.5,3\nb,[x],,\n'
EXCEL = 'sep=;\nMy prompts;;;\n;;;\nID;Prompt; Temperature;Max Tokens\na;"Say ""é"",\nthen stop; or not";0,5;3,0\n;;;\nb;[x]\n'  # noqa: E501
FILES = {
    "a.jsonl": JSONL,
    "blank.jsonl": "\n" + JSONL.replace("\n", "\n \n\ufeff").replace('"prompt"', '"Prompt"'),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "values": "".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": CSV,
    "titled.csv": "Prompt\n\n" + CSV,
    "excel.csv": EXCEL,
    "tabs.tsv": "Exported today\n" + CSV.replace(",", "\t").replace('"\t\n', '",\n'),
    "unnamed": CSV,
}


@pytest.fixture
def read(tmp_path):
    def call(name, data, column=None, form=None):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        with data_file(tmp_path / name, form, column) as layout:
            count = survey(layout, column).rows
            found = list(read_rows(layout, RowOptions(prompt_column=column)))
        assert count == len(found)
        return found

    return call


@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_gives_the_same_rows_and_seeds(read, name):
    expected = [(row.id, row.seed, ROWS[at]) for at, row in enumerate(read("clean.jsonl", JSONL))]
    for encoding, newline in [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("utf-8", "\r"),
    ]:
        data = re.sub("\n(?!then stop)", newline, FILES[name]).encode(encoding)
        for found in read(name, data), read(name + ".gz", gzip.compress(data)):
            assert [(row.id, row.seed, row.columns) for row in found] == expected


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


SHARED = [{"from": ("human", "gpt")[at % 2], "value": x} for at, x in enumerate("abcd")]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": chat("a", "b", "c")}, chat("a", "b", "c")),
        ({"question": chat("a")}, chat("a")),
        ({"prompt": '[{"a": 1}]', "context": "b"}, '[{"a": 1}]'),
        ({"instruction": "When?", "context": "In May.", "response": "x"}, "When?\n\nIn May."),
        ({"instruction": "Add.", "input": "1, 2", "output": "3", "text": "x"}, "Add.\n\n1, 2"),
        ({"instruction": "Sing.", "input": "", "history": []}, "Sing."),
        ({"question": "When?", "Passage": "In May."}, "In May.\n\nWhen?"),
        ({"system_prompt": "Be brief.", "question": "a"}, chat("a", system="Be brief.")),
        ({"conversations": SHARED}, chat("a", "b", "c")),
        ({"instruction": "a", "conversations": SHARED[:2]}, "a"),
        ({"messages": SHARED[:1]}, chat("a")),
        ({"conversations": SHARED[:2], "system": "s"}, chat("a", system="s")),
        ({"prompt": "a\r\nb\rc\nd"}, "a\r\nb\rc\nd"),
    ],
    ids=range(13),
)
def test_a_well_known_data_set_gives_its_whole_prompt_in_every_format(read, row, prompt):
    table = pandas.DataFrame([row])
    as_json = table.map(lambda x: x if isinstance(x, str) else json.dumps(x))
    files = {
        "a.jsonl": json.dumps(row),
        "a.parquet": table.to_parquet(),
        "python.csv": table.to_csv(index=False),
        "json.csv": as_json.to_csv(index=False, lineterminator="\r\n"),
    }
    kind = "prompt" if isinstance(prompt, str) else "messages"
    for name, data in files.items():
        (found,) = read(name, data)
        assert read_prompt(found.columns, None) == (kind, prompt), name


def test_a_named_column_is_sent_alone(read):
    (row,) = read("a.jsonl", '{"instruction": "a", "input": "b"}', "instruction")
    assert read_prompt(row.columns, "instruction") == ("prompt", "a")


def test_an_empty_prompt_keeps_its_row_and_so_the_ids_after_it(read):
    table = pandas.DataFrame({"prompt": ["a", "", "b"]})
    from_json = read("a.jsonl", table.to_json(orient="records", lines=True))
    from_csv = read("a.csv", table.to_csv(index=False) + "\n")
    assert [(x.id, x.seed, x.columns) for x in from_csv] == [
        (x.id, x.seed, x.columns) for x in from_json
    ]


def test_parquet_and_standard_input(read, monkeypatch):
    widened = [ROWS[0] | {"max_tokens": 3.0}, ROWS[1] | {"max_tokens": float("nan")}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(widened), data := io.BytesIO())
    assert repr([row.columns for row in read("a.parquet", data.getvalue())]) == repr(ROWS)
    for piped in data.getvalue(), gzip.compress(CSV.encode()):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        with data_file(Path("-"), None, None) as layout:
            assert [record.value for record in layout] == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'One, text\n\n{two} "2"\n[three]'),
        ("a.csv", 'prompt\nOne, text\n\n"{two} ""2"""\n[three]\n'),
        ("a.json", json.dumps(["One, text", '{two} "2"', "[three]"])),
    ],
)
def test_a_line_may_be_all_prompt(read, name, text):
    found = [row.columns for row in read(name, text)]
    assert found == [{"prompt": x} for x in ("One, text", '{two} "2"', "[three]")]


def test_cells_take_their_columns_types(read):
    header = "Ask,messages,stop,ignore_eos,seed,top_k,Note\n"
    (row,) = read("a.csv", header + "7,[{'role': 'user'}],END,TRUE,1.2E+15,1.000,007", "ask")
    assert list(row.columns.values()) == [
        *("7", [{"role": "user"}], "END", True),
        *("1.2E+15", "1.000", "007"),  # The first two are then refused as parameters.
    ]


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.jsonl", b'{"prompt": "cut', "not valid JSON"),
        ("a.jsonl", b'{"prompt":', "not valid JSON"),
        ("a.jsonl", b"2 more to do", "not valid JSON"),
        ("a.jsonl", b'[{"prompt"', "not valid JSON"),
        ("a.jsonl", b'{"a":' * 9999, "not valid JSON"),
        ("a.jsonl", b'{"prompt": "caf\xe9"}', "byte 0xe9"),
        ("a.csv", b"1,a,b", "3 cells under a header of 2"),
        ("a.csv", b'1,"a" b', "not valid CSV"),
        ("a.txt", b"caf\xe9", "byte 0xe9"),
    ],
    ids=range(9),
)
def test_a_bad_line_spoils_only_its_own_row(read, name, bad, cause):
    first, good = {"a.jsonl": (b"", b'{"prompt": "a"}'), "a.csv": (b"x,prompt", b"1,a")}.get(
        name, (b"", b"a")
    )
    before, spoiled, after = read(name, b"\n".join([first, good, bad, good]))
    assert (spoiled.line, cause in spoiled.fault, after.line) == (3, True, 4)
    assert before.columns["prompt"] == after.columns["prompt"] == "a"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", " \n", "is empty"),
        ("a.json", '[{"prompt": "a"},\n{"prompt" "b"}]', "line 2 is not valid JSON"),
        ("a.json", '[{"prompt": "a"}', "needs a comma or its end"),
        ("a.jsonl", '{"ask": "a"}', r"\['ask'\] with --prompt-column"),
        ("a.jsonl", '{"question": "a", "text": ""}', "question or text"),
        ("a.jsonl", '{"question": "a", "choices": ["b"]}', "choices seems to be a part of the"),
        ("a.jsonl", '{"question": "a", "context": ["b"]}', "context seems to be a part of the"),
        ("a.jsonl", '{"conversations": [{"from": "Bob", "value": "a"}]}', "a turn's from"),
        ("a.csv", "prompt\n[{'role': 'user', 'content': 'cut", "starts as a list of messages"),
        ("a.csv", 'prompt\n"[1, 2]"', "may be text or token ids"),
        ("a.csv", "ask,b\n1,2", r"columns \['ask', 'b'\].*--prompt-column"),
        ("a.csv", "no,type,body\n1,Query,Where is it?\n2,Praise,Well done", "'no', 'type', 'body'"),
        ("a.csv", ",body\n0,Query\n1,Praise", "--prompt-column"),
        ("a.csv", "body\nQuery\nPraise", "--prompt-column"),
        ("a.txt", "id\tprompt\n1\ta", "--format text or --format csv"),
        ("a.txt", '{"prompt": "a"}', "--format text or --format json"),
        ("piped", "prompt\na", "--format text or --format csv"),
        ("a.csv", 'prompt,b\n"a,1\nc,2\n', "line 2 is not valid CSV"),
        ("a.csv", 'prompt,"b" c\na,1', "line 1 is not valid CSV"),
        ("a.csv", "prompt,Prompt\na,b", "two columns named"),
        ("a.gz", gzip.compress(JSONL.encode())[:-9], "cut-off or damaged gzip"),
        ("a.parquet", "PAR1", "cannot be read as Parquet"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        ("a.txt", "a".encode("utf-16") + b"\x00", "not UTF-8 or UTF-16"),
        ("a.txt", "a\n" + "b" * 200_000, "line 2 is longer than"),
        ("a.jsonl", '"a"\n"' + "b" * 200_000, "line 2 is longer than"),
    ],
    ids=range(26),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, monkeypatch, name, data, cause):
    monkeypatch.setattr(source, "MAX_RECORD", 100_000)
    with pytest.raises(InputError, match=cause):
        read(name, data)


def test_a_parquet_value_that_python_cannot_hold_is_refused(read):
    far_future = pyarrow.array([2**62], pyarrow.timestamp("ms"))
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"], "when": far_future}), data)
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read("a.parquet", data.getvalue())


@pytest.mark.parametrize("error", [TypeError, ValueError])
@pytest.mark.parametrize("place", ["as_row", "read_prompt"])
def test_a_bug_is_not_reported_as_a_bad_row(read, monkeypatch, place, error):
    monkeypatch.setattr(f"mtp_jax.records.rows.{place}", Mock(side_effect=error("planted")))
    with pytest.raises(error, match=r"^planted$"):
        read("a.jsonl", JSONL)


def test_a_limit_holds_for_what_gzip_unpacks_to(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(bytes(1001)))
    with source.opened(tmp_path / "a", 1001) as within:
        assert within.digest()
    with pytest.raises(InputError, match="is larger than"), source.opened(tmp_path / "a", 1000):
        pass


VALUES = st.dictionaries(st.text(max_size=3), st.integers() | st.text() | st.lists(st.booleans()))


@settings(max_examples=60)
@given(st.lists(VALUES | st.text(), max_size=5), st.integers(1, 9), st.sampled_from([None, 1]))
def test_json_is_the_same_wherever_a_read_ends(tmp_path_factory, values, piece, indent):
    file = tmp_path_factory.getbasetemp() / "pieces"
    apart = "\n".join(json.dumps(value, indent=indent) for value in values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "_PIECE", piece)
        for text in apart, json.dumps(values, indent=indent):
            file.write_text(text)
            assert [x.value for x in json_values.json_records(source.Source(file, ""))] == values


def test_a_seed_follows_the_id_and_repeats_differ(read):
    def seeds(*ids):
        text = "\n".join(json.dumps({"id": name, "prompt": "a"}) for name in ids)
        return [row.seed for row in read("a.jsonl", text)]

    a, b, again, nameless = seeds("a", 7, "a", None)
    assert len({a, b, again, nameless}) == 4
    assert seeds("7", "a") == [b, a]
    assert a == 1602278757458409  # Stored runs resume with these.


@pytest.mark.parametrize("name", ["a.txt", "piped"])
def test_sentences_with_commas_are_no_table(read, name):
    prompts = ["Say hello.", "Pick audio, text, video", "Add one, two, three"]
    assert [row.columns["prompt"] for row in read(name, "\n".join(prompts))] == prompts


def test_spaces_after_a_delimiter_are_kept_unless_the_header_has_them(read):
    assert read("a.csv", "id,prompt\n7,  return x")[0].columns["prompt"] == "  return x"
    assert read("a.csv", 'id, prompt\n7, "a, b"')[0].columns["prompt"] == "a, b"


def test_what_pandas_writes_for_arrays_and_integers(read):
    cells = {"turns": [np.array(["Hi.", "it's " * 20, "Bye."])], "stop_token_ids": [np.arange(2)]}
    (row,) = read("a.csv", pandas.DataFrame(cells).to_csv(index=False))
    assert row.columns == {"turns": ["Hi.", "it's " * 20, "Bye."], "stop_token_ids": [0, 1]}
    nested = {"max_tokens": 8.0, "stop_token_ids": [1.0], "temperature": 1.0}
    (row,) = read("a.jsonl", json.dumps({"prompt": "a", "sampling_params": nested}))
    expected = {"max_tokens": 8, "stop_token_ids": [1], "temperature": 1.0}
    assert repr(row.columns["sampling_params"]) == repr(expected)


def test_the_nulls_that_parquet_pads_with_are_dropped_from_known_columns(read):
    tools = [[{"parameters": {"properties": {name: {"type": "string"}}}}] for name in "ab"]
    table = pyarrow.table({"prompt": ["a", "b"], "tools": tools, "mine": [{"a": 1}, {"b": 2}]})
    pyarrow.parquet.write_table(table, data := io.BytesIO())
    rows = read("a.parquet", data.getvalue())
    assert [row.columns["tools"] for row in rows] == tools
    assert rows[0].columns["mine"] == {"a": 1, "b": None}


KNOWN = st.sampled_from(["prompt", "text", "Query", "input", "question", "id", "turns", "Prompts"])
PIECES = KNOWN | st.sampled_from([*",;|\t\"'[{ é7", ", ", "a", "Say it", '{"', "\n"])
CELLS = KNOWN | st.lists(PIECES, min_size=1, max_size=4).map("".join).filter(str.strip)
NAMES = st.lists(st.sampled_from(["no", "type", "body", "Note", "a b"]), max_size=3, unique=True)


def with_csv_module(frame, delimiter, **options):
    csv.writer(out := io.StringIO(), delimiter=delimiter, **options).writerows(
        [frame.columns, *frame.to_numpy()]
    )
    return out.getvalue()


WRITERS = [
    ("a.csv", lambda frame: with_csv_module(frame, ",")),
    ("a.csv", lambda frame: with_csv_module(frame, ";", quoting=csv.QUOTE_ALL)),
    ("a.csv", lambda frame: with_csv_module(frame, "|")),
    ("a.tsv", lambda frame: with_csv_module(frame, "\t")),
    ("a.csv", lambda frame: frame.to_csv()),
    ("a.csv", lambda frame: frame.to_csv(index=False, sep=";")),
    ("a.jsonl", lambda frame: frame.to_json(orient="records", lines=True)),
    ("a.json", lambda frame: frame.to_json(orient="records", indent=1)),
    ("a.parquet", lambda frame: frame.to_parquet()),
]


def read_prompts(folder, name, data):
    """The prompts, with None for a row that is refused. If the file is refused, None alone."""
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    try:
        with data_file(folder / name, None, None) as layout:
            survey(layout, None)
            rows = list(read_rows(layout, RowOptions()))
    except InputError:
        return None
    return [None if row.fault else read_prompt(row.columns, None)[1] for row in rows]


@settings(max_examples=600)
@given(NAMES, st.sampled_from(["prompt", "text", None]), st.sampled_from(WRITERS), st.data())
def test_a_table_is_read_back_exactly_or_refused(tmp_path_factory, others, column, writer, data):
    names = data.draw(st.permutations([*others, column or "ask"]))
    row = st.lists(CELLS, min_size=len(names), max_size=len(names))
    frame = pandas.DataFrame(data.draw(st.lists(row, min_size=1, max_size=4)), columns=names)
    found = read_prompts(tmp_path_factory.getbasetemp(), writer[0], writer[1](frame))
    if found is not None:
        assert column
        expected = frame[column].tolist()
        assert found == [want if got else None for want, got in zip(expected, found, strict=True)]
    elif column and len(names) > 1:
        pytest.fail("a table with a known column was refused")


@settings(max_examples=300)
@given(st.lists(CELLS.filter(lambda cell: "\n" not in cell), min_size=1, max_size=5))
def test_a_list_of_prompts_is_read_back_exactly_or_refused(tmp_path_factory, prompts):
    folder = tmp_path_factory.getbasetemp()
    assert read_prompts(folder, "a.txt", "\n".join(prompts)) in (prompts, None)
    assert read_prompts(folder, "a.json", json.dumps(prompts)) == prompts

"""`engine serve --config` and `--chat-template`: files that people write."""

import json
from pathlib import Path

import pytest

from graphs.bundle.source import Bundle
from graphs.errors import UserError
from tests.driving import as_lines, engine
from tools.commands.serve import serve

CONFIG = """\
model = "owner/name"
http = ":8000"
cors-origin = ["https://chat.example/"]
max_queue = 9
drain-seconds = 1.5
guards = false
batch = [1, 2]
journal = "state/journal"
socket = "s"
"""
TEMPLATE = "{% for m in messages %}\n{{ m.content }}!{% endfor %}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *flags, encoding="utf-8"):
        (path := tmp_path / "serve.toml").write_text(text, encoding)
        return serve.make_context("serve", ["--config", str(path), *flags]).params

    return read


def test_a_file_gives_what_the_flags_would_with_paths_from_its_own_folder(read, tmp_path):
    flags = "owner/name --http :8000 --cors-origin https://chat.example --max-queue 9 --no-guards"
    flags += f" --drain-seconds 1.5 --batch 1,2 --journal {tmp_path}/state/journal"
    typed = serve.make_context("serve", [*flags.split(), "--socket", f"{tmp_path}/s"]).params
    assert read(CONFIG) == read(CONFIG.replace("\n", "\r\n"), encoding="utf-16") == typed
    (tmp_path / "smol").mkdir()
    assert read('bundle = "smol"')["bundle"] == str(tmp_path / "smol")


def test_the_command_line_wins(read):
    found = read(CONFIG, "other", "--max-queue", "4096", "--guards", "--cors-origin", "*")
    wanted = {"bundle": "other", "max_queue": 4096, "enabled": True, "cors_origins": ("*",)}
    assert found.items() >= (wanted | {"http": ":8000"}).items()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("max-queu = 1", "no key `max-queu`; did you mean `max-queue`"),
        ("no-guards = true", "did you mean `guards`"),
        ('api-key = "sesame"', "did you mean `api-key-file`"),
        ('config = "other.toml"', "no key `config`"),
        ("[server]\nthreads = 1", r"no table \[server\]"),
        ("threads = 1.5", "`threads`.*not a valid integer"),
        ("threads = true", "`threads`.*not True"),
        ("threads = [1, 2]", "`threads`"),
        ("drain-seconds = nan", "`drain-seconds`"),
        ('guards = "false"', "true or false"),
        ('batch = [1, "x"]', "`batch`"),
        ('cors-origin = "localhost"', "`cors-origin`"),
        ('journal = ""', "empty"),
        ("max-queue = 1\nmax_queue = 2", "twice"),
        ("http = :8000", "not TOML.*line 1"),
        ("format_version = 2", "format version 2"),
    ],
)
def test_a_mistake_is_named_with_its_file(read, text, said):
    with pytest.raises(UserError, match=f"serve.toml.*{said}") as error:
        read(text, "bundle")
    assert "sesame" not in str(error.value)


def test_the_shipped_config_is_read():
    path = Path(__file__).parents[2] / "profiles/systemd/serve.toml"
    assert serve.make_context("serve", ["--config", str(path)]).params["http"] == "127.0.0.1:8000"


def test_a_chat_template_is_built_in_or_given_to_a_built_bundle(bundle, target, tmp_path):
    def prompt_tokens(*arguments):
        line = as_lines({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
        reply = engine("serve", *arguments, "--threads", 1, input=line).stdout
        return json.loads(reply)["usage"]["prompt_tokens"]

    (tmp_path / "t.jinja").write_text(TEMPLATE.replace("\n", "\r\n"), "utf-8-sig")
    (config := tmp_path / "c.toml").write_text('chat-template = "t.jinja"')
    assert prompt_tokens(bundle.path, "--config", config) == len("Hi!")
    (saved := tmp_path / "t.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    small = ("--backend", "cpu", "--batch", 1, "--k", 0, "--max-context", 32, "--threads", 1)
    engine("build", target, "-o", tmp_path / "b", "--chat-template", saved, *small)
    assert Bundle(tmp_path / "b").text.chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("text", "said"), [("", "no chat template"), ("\n{% for m in messages }", "not Jinja: line 2")]
)
def test_a_wrong_template_is_refused_before_any_work(tmp_path, text, said):
    (path := tmp_path / "t.jinja").write_text(text)
    with pytest.raises(UserError, match=said):
        serve.make_context("serve", ["owner/name", "--chat-template", str(path)])

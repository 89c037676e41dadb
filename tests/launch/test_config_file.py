"""A --config file gives what the same flags give on the command line, through vLLM's own parser."""

import random
from contextlib import suppress

import pytest
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from strata_patches import config_flag
from strata_vllm.errors import StrataError
from strata_vllm.launch import config_file
from strata_vllm.launch.settings import Settings


@pytest.fixture(scope="module")
def parser():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.config.device.DeviceConfig.__post_init__", lambda self: None)  # it wants a platform
        for name in ("parse_args", "_pull_args_from_config", "load_config_file"):
            patch.setattr(FlexibleArgumentParser, name, getattr(FlexibleArgumentParser, name))
        config_flag.apply(config_file.read_flags)
        parser = FlexibleArgumentParser()
        ServeSubcommand().subparser_init(parser.add_subparsers())
        yield parser


@pytest.fixture
def parse(parser, tmp_path):
    def parse(content, *words):
        path = tmp_path / "serve.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        args = parser.parse_args(
            ["serve", *(word.replace("FILE", str(path)) for word in words or ("m", "--config=FILE"))]
        )
        args.config = None
        return args

    return parse


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", []),
        ("---\n# nothing yet\n", []),
        ("api-key: example", ["--api-key", "example"]),
        ("API_Key : 0123  # octal to YAML", ["--api-key", "0123"]),
        ("--api-key: -no.1", ["--api-key=-no.1"]),
        ("api-key: [no, 1.10, 'a # b']", ["--api-key", "no", "1.10", "a # b"]),
        ("strata-mtp: off", ["--strata-mtp", "off"]),
        ("strata-gpus: 1:24", ["--strata-gpus", "1:24"]),
        ("strata-gpus:\n  - 0:12GiB\n  - 1", ["--strata-gpus", "0:12GiB, 1"]),
        ("enable-prefix-caching: false", ["--no-enable-prefix-caching"]),
        ("enable_prefix_caching: 'Off'", ["--no-enable-prefix-caching"]),
        ("no-enable-prefix-caching: false", ["--enable-prefix-caching"]),
        ("disable-uvicorn-access-log: no", []),
        ("enforce-eager: yes\nheadless: false", ["--enforce-eager"]),
        ("hf-token: true", ["--hf-token"]),
        ("allowed-origins: [http://a]", ["--allowed-origins", '["http://a"]']),
        ("allowed-origins: []", ["--allowed-origins", "[]"]),
        ("middleware: [a.b, c.d]", ["--middleware", "a.b", "--middleware", "c.d"]),
        (
            "hf-overrides: {a: 1e6, b: [off, '1', 1:24], c: null}",
            ["--hf-overrides", '{"a": 1e6, "b": [false, "1", "1:24"], "c": null}'],
        ),
        ("hf-overrides.a.b_c: 1\nhf_overrides.d: 2", ["--hf-overrides", '{"a": {"b_c": 1}, "d": 2}']),
        (b"\xef\xbb\xbfport: 1\r\napi-key: \xc3\xa9\r\n", ["--port", "1", "--api-key", "é"]),
        ("port: 1\r\n".encode("utf-16"), ["--port", "1"]),
    ],
)
def test_a_file_equals_its_flags(parser, parse, content, words):
    assert vars(parse(content)) == vars(parser.parse_args(["serve", "m", *words]))


@pytest.mark.parametrize(
    "words", ["m --config FILE --port 2", "--port 2 --config=FILE --model m", "--config FILE m --port=2"]
)
def test_the_command_line_wins(parse, words):
    args = parse("model: other\nport: 1\napi-key: [a, b]", *words.split())
    assert (args.model_tag, args.port, args.api_key) == ("m", 2, ["a", "b"])


def test_a_second_file_is_refused(parse, capsys):
    with pytest.raises(SystemExit):
        parse("", "m", "--config=FILE", "--config", "FILE")
    assert "--config is given twice" in capsys.readouterr().err


def test_lists_and_home_folders_reach_the_settings(parse, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    args = parse("strata-gpus: [0, 1]\nstrata-reserve: [0,5GiB]\nssl-keyfile: ~/key")
    assert Settings.parse(Settings.given_in(args)).reserve == (0, 5 << 30)
    assert args.ssl_keyfile == "/home/me/key"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (f"port: 1\napi-key: {value}", "line 2: api-key has no value")
            for value in ("", "''", "~", "#secret", "[a, '']")
        ),
        ("api-key: []", "empty list"),
        ("api-key: ${KEY}", "no variables"),
        ("api-key: {{KEY}}", "use quotes"),
        ("api-key: {a: b}", "takes one value"),
        ("api-key: !secret", "in quotes"),
        ("api-key: *secret", "in quotes"),
        ("api-key: [a, --enforce-eager]", "starts with a dash"),
        ("api-key: a\n\napi_key: b", "line 3: api-key is also set on line 1"),
        ("enforce-eager: true\nno-enforce-eager: true", "also set"),
        ("hf-overrides: {a: 1}\nhf-overrides.b: 1", "also set"),
        ("hf-overrides: {a: 1, a: 2}", "'a' twice"),
        ("apikey: secret", "Did you mean api-key"),
        ("config: other.yaml", "not a flag that a file can set"),
        ("port: [1, 2]", "takes one value"),
        ("strata-gpus: [0: 12GiB]", "list of plain values"),
        ("enforce-eager: 1", "Write true or false"),
        ("override-generation-config: {temperature: 0,7}", "decimals with a point"),
        ("override-generation-config:\n  temperature: 0,7", "line 2: '0,7' is ambiguous"),
        ("api-key=secret", "name: value"),
        ("port: 1\napi-key:secret\nhost: a", "line 2: this is not YAML"),
        ("port: 1\n---\napi-key: secret", "not YAML"),
        (b"api-key: secret\xe9", "UTF-8"),
        pytest.param("a: " + "[" * 600, "not YAML", id="deep"),
        pytest.param("#" * (config_file.LARGEST + 1), "over 256 KiB", id="large"),
    ],
)
def test_refusals_name_the_cause_and_show_no_key(parse, content, message):
    with pytest.raises(StrataError, match=message) as refusal:
        parse(content)
    assert "secret" not in str(refusal.value).partition("serve.yaml")[2]


@pytest.mark.parametrize(("name", "message"), [("absent.yaml", "No such file"), (".", "a folder or a pipe")])
def test_what_is_no_file_is_refused(tmp_path, name, message):
    with pytest.raises(StrataError, match=message):
        config_file.read_flags(str(tmp_path / name), {})


def test_a_mangled_file_is_read_or_refused(parser, tmp_path):
    draw, path = random.Random(0), tmp_path / "serve.yaml"
    actions = parser._subparsers._group_actions[0].choices["serve"]._option_string_actions
    pieces = [*"[]{}:,-?'\"#&*!|>%.~ \t\n", ": ", "\n  ", '"\\Uffffffff"', "null", "1e999", "\xa0", "hf-overrides.a"]
    outcomes = set()
    for _ in range(600):
        text = "plugin: strata\napi-key: [a, b]\nenforce-eager: no\nhf-overrides:\n  a: {b: [1, 2.5]}\n"
        for at in draw.sample(range(len(text)), 2):
            text = text[:at] + draw.choice(pieces) + text[at + draw.randrange(3) :]
        path.write_text(text)
        outcomes.add(config_file.asks_for_strata(str(path)))
        with suppress(StrataError):
            assert all(isinstance(word, str) for word in config_file.read_flags(str(path), actions))
            outcomes.add("read")
    assert outcomes == {True, False, "read"}

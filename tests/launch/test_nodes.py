"""What the nodes check before they plan. Meetings are on 127.0.0.1."""

import shutil
import socket
from argparse import Namespace
from dataclasses import fields

import pytest
from vllm.engine.arg_utils import EngineArgs

from strata_vllm.errors import StrataError
from strata_vllm.formats.digest import sampled_digest
from strata_vllm.formats.gguf.header import read_header
from strata_vllm.launch.finding.draft import with_draft
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.launch.nodes import addresses, introduction, meeting
from strata_vllm.launch.nodes.introduction import Introduction
from strata_vllm.launch.nodes.roles import check_role
from strata_vllm.launch.settings import Settings
from strata_vllm.spec.launch import Assignment, Launch
from tests.support.nodes import free_port
from tests.support.tiny_models import tiny_drafted, tiny_model


@pytest.fixture(scope="module")
def introduce():
    stock = EngineArgs()
    defaults = {field.name: getattr(stock, field.name) for field in fields(stock)}

    def introduce(model=None, mtp="off", settings=(), **given):
        checkpoint = with_draft(open_checkpoint(str(model or tiny_model("qwen35moe").gguf)), mtp)
        own = Introduction.of(Namespace(**defaults | given), Settings.parse(dict(settings)), checkpoint)
        return Introduction.read(1, own.model_dump_json().encode())

    return introduce


def test_nodes_may_differ_in_what_is_their_own(introduce, tmp_path):
    renamed = shutil.copyfile(tiny_model("qwen35moe").gguf, tmp_path / "copy.gguf")
    own = {"gpus": "1:8GiB", "ram": "20GiB", "cpu_threads": 3, "state_dir": tmp_path}
    second = introduce(renamed, settings=own, node_rank=1, hf_token="hf_secret", served_model_name=["mine"])

    introduce().require_same(second, 1)
    assert "hf_secret" not in second.model_dump_json()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dtype": "float16"}, "differ in --dtype: node 0 has 'auto', and node 1 has 'float16'"),
        ({"max_model_len": 99}, "differ in --max-model-len: node 0 has no value, and node 1 has '99'"),
        ({"hf_overrides": {"rope_theta": 5}}, "differ in --hf-overrides"),
        ({"settings": {"draft_min_p": 0.5}}, "differ in --strata-draft-min-p"),
    ],
)
def test_a_flag_that_differs_is_named(introduce, given, message):
    with pytest.raises(StrataError, match=message):
        introduce().require_same(introduce(**given), 1)


def test_files_that_differ_are_named(introduce):
    with pytest.raises(StrataError, match=r"model's files: node 0 has 'bf16.gguf' .* node 1 has 'q8_0.gguf'"):
        introduce().require_same(introduce(tiny_model("qwen35moe").quantized), 1)
    with pytest.raises(StrataError, match=r"MTP draft: node 0 has no such file, and node 1 has 'mtp-bf16.gguf'"):
        introduce().require_same(introduce(mtp=str(tiny_drafted("qwen35moe").gguf)), 1)


def test_tokenizers_and_plugins_are_compared_by_their_contents(introduce, tmp_path):
    folder = tiny_model("qwen35moe").folder
    first, text = introduce(folder), (folder / "tokenizer.json").read_bytes()
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    first.require_same(introduce(folder, tokenizer=str(copy), reasoning_parser="qwen3"), 1)

    (copy / "tokenizer.json").write_bytes(text.replace(b"<|", b"<!"))
    with pytest.raises(StrataError, match=r"the tokenizer: node 0 has 'tokenizer.json'"):
        first.require_same(introduce(folder, tokenizer=str(copy)), 1)
    with pytest.raises(StrataError, match=r"the tokenizer: node 0 has 'tokenizer.json'.* node 1 has no such file"):
        introduce(tokenizer=str(copy)).require_same(introduce(), 1)

    (plugin := tmp_path / "mine.py").write_text("pass")
    with pytest.raises(StrataError, match="--reasoning-parser-plugin: node 0 has no such file"):
        first.require_same(introduce(folder, reasoning_parser_plugin=str(plugin)), 1)
    with pytest.raises(StrataError, match="--reasoning-parser-plugin cannot be read"):
        introduce(reasoning_parser_plugin=str(tmp_path / "absent.py"))


def test_software_that_differs_is_named(introduce, monkeypatch):
    first, stock = introduce(), introduction.version
    monkeypatch.setattr(introduction, "_PACKAGES", introduction._PACKAGES[1:])
    with pytest.raises(StrataError, match="differ in Strata's code"):
        first.require_same(introduce(), 1)
    monkeypatch.setattr(introduction, "version", lambda name: "0.36.99" if name == "vllm" else stock(name))
    with pytest.raises(StrataError, match=r"the version of vllm: node 0 has '0.36.\d+', and node 1 has '0.36.99'"):
        first.require_same(introduce(), 1)
    with pytest.raises(StrataError, match="Node 2 runs another version of Strata"):
        Introduction.read(2, b'{"software": 1}')


def test_a_change_to_any_one_tensor_changes_the_digest(tmp_path):
    from safetensors.torch import load_file, save_file

    model = tiny_model("granitemoe")
    gguf = shutil.copyfile(model.gguf, tmp_path / "model.gguf")
    digests, tensors = {sampled_digest(gguf)}, read_header(gguf).tensors
    with gguf.open("r+b", buffering=0) as file:
        for tensor in tensors:
            file.seek(tensor.offset)
            file.write(b"\x55" * tensor.num_bytes)
            digests.add(sampled_digest(gguf))
    assert len(digests) == 1 + len(tensors)

    weights, path = load_file(model.folder / "model.safetensors"), tmp_path / "model.safetensors"
    for name in weights:
        save_file(weights | {name: weights[name] + 1}, path)
        digests.add(sampled_digest(path))
    assert len(digests) == 1 + len(tensors) + len(weights)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"nnodes": 9}, "from 1 to 8"),
        ({"node_rank": 2}, "numbers the machines from 0 to 1"),
        ({"nnodes": 1, "headless": True}, "--headless is for the machines after the first"),
        ({"node_rank": 1}, "--node-rank 1 needs --headless"),
        ({"master_port": 70000}, "from 1 to 65535"),
        ({}, "--strata-disk-cache does not work with stages on several machines"),
    ],
)
def test_roles_that_make_no_sense_are_refused(given, message):
    args = Namespace(
        **{"nnodes": 2, "node_rank": 0, "headless": False, "master_port": 29501} | given, data_parallel_size=1
    )
    with pytest.raises(StrataError, match=message):
        check_role(args, Settings.parse({"disk_cache": "1GiB"}))


def test_addresses_as_typed():
    assert addresses.resolve(" 127.0.0.1 ") == addresses.resolve("localhost") == "127.0.0.1"
    with pytest.raises(StrataError, match="no machine's address"):
        addresses.resolve("0.0.0.0")


def test_a_name_that_means_loopback_is_refused(monkeypatch):
    hosts = {"desk": ["127.0.1.1"], "six": ["::1"], "both": ["127.0.1.1", "192.0.2.7"], "LocalHost.": ["127.0.0.1"]}

    def look_up(name, *args, **kwargs):
        return [(None, None, None, "", (each, 0)) for each in hosts.get(name, [name])]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for name in ("desk", "six"):
        with pytest.raises(StrataError, match=f"'{name}' means {hosts[name][0]} here, which no other machine"):
            addresses.resolve(name)
    found = [addresses.resolve(name) for name in ("both", "LocalHost.", "127.0.1.1", "[::1]")]
    assert found == ["192.0.2.7", "127.0.0.1", "127.0.1.1", "::1"]


def test_the_engine_opens_only_the_address_that_reaches_the_first_node(monkeypatch):
    interfaces = {
        "lo": ["127.0.0.1"], "wlan0": ["203.0.113.9", "192.0.2.7", "192.0.2.8", "2001:db8::7"],
        "eth0": ["198.51.100.2", "fe80::1%eth0"], "wlan0:1": ["192.0.2.8"], "wg0": ["2001:db8::2"],
    }  # fmt: skip
    found = {
        name: [Namespace(address=each, family=socket.AF_INET6 if ":" in each else socket.AF_INET) for each in own]
        for name, own in interfaces.items()
    }
    monkeypatch.setattr(addresses.psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(addresses.os, "environ", environment := {})

    for address in ("192.0.2.7", "2001:db8::7"):
        with pytest.raises(StrataError, match=r"gloo would listen on 203\.0\.113\.9, the first address of wlan0"):
            addresses.open_engine_to(address)
    with pytest.raises(StrataError, match="no interface lists"):
        addresses.open_engine_to("192.0.2.99")
    assert not environment

    for address, name in {
        "198.51.100.2": "eth0",
        "192.0.2.8": "wlan0:1",
        "2001:db8::2": "wg0",
        "127.0.0.2": "lo",
    }.items():
        addresses.open_engine_to(address)
        assert environment == {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": name}


def test_a_meeting_refuses_a_taken_port_a_taken_rank_and_a_long_wait(monkeypatch):
    monkeypatch.setattr(meeting, "Pulse", lambda *args: Namespace(loss=None))  # it would end this process
    port = free_port()
    with pytest.raises(StrataError, match=f"Nothing has come from node 0 in 0.2 s, at 127.0.0.1, port {port}"):
        meeting.Meeting(1, 3, "127.0.0.1", port, 0.2)

    first, second = (meeting.Meeting(rank, 3, "127.0.0.1", port, 0.2) for rank in (0, 1))
    second.tell("offer", b"mine")

    assert first.hear(1, "offer") == b"mine"
    with pytest.raises(StrataError, match="Nothing has come from node 2"):
        first.hear(2, "offer")
    with pytest.raises(StrataError, match="Another machine has joined as node 1"):
        meeting.Meeting(1, 3, "127.0.0.1", port, 0.2)
    with pytest.raises(StrataError, match="Address already in use"):
        meeting.Meeting(0, 3, "127.0.0.1", port, 0.2)


def test_the_tightest_node_bounds_the_parked_blocks():
    stages = [Assignment.model_construct(node=node) for node in (0, 0, 1, 1)]
    launch = Launch.model_construct(stages=stages, ram_cache=1600, node_ram_caches=(1000, 600))
    assert launch.num_parked_blocks([10, 40, 60, 40]) == 6

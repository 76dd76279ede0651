"""The connector's settings as people type them. tests/engine/test_settings.py has their effects."""

import pytest

from kvshm import Error
from kvshm.connector.vllm import names
from kvshm.connector.vllm.compat.releases import check_version
from kvshm.connector.vllm.settings import RequestOptions, Settings
from kvshm.transport.protocol.address import Address

PREFIXES = ["kvshm.", "lmcache.mp."]


def parse(prefix="lmcache.mp.", **keys):
    return Settings.parse({prefix + name: value for name, value in keys.items()})


def test_no_settings_give_the_documented_defaults():
    expected = Settings(Address("localhost", 5555), 300, 10, False, False, "auto", notices=())
    assert Settings.parse(None) == Settings.parse({}) == expected
    assert parse(host=None, server_urls=[]) == parse(server_urls="") == expected


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(
    "keys",
    [
        {"host": "tcp://box", "port": 6555},
        {"host": "box", "port": "6555"},
        {"host": " TCP://Box/ ", "port": " 6555 "},
        {"host": "box", "port": 6555.0},
        {"host": "box:6555"},
        {"host": "box:6555", "port": 6555},
        {"server_urls": ["tcp://box:6555"]},
        {"server_urls": "tcp://box:6555"},
        {"server_urls": " box : 6555, "},
        {"server_urls": '[ "tcp://box:6555" ]'},
        {"server_urls": ["box"], "port": 6555},
        {"Server_URLs ": "box:6555"},
    ],
    ids=str,
)
def test_each_way_to_write_an_address_equals_the_clean_form(prefix, keys):
    assert parse(prefix, **keys) == Settings(Address("box", 6555))


@pytest.mark.parametrize(
    "keys",
    [
        {"host": "::1", "port": 6555},
        {"host": "[::1]", "port": "6555"},
        {"host": "tcp://::1", "port": 6555},
        {"server_urls": "[::1]:6555"},
        {"server_urls": ["tcp://[::1]:6555"]},
    ],
    ids=str,
)
def test_ipv6_works_with_or_without_brackets(keys):
    assert parse(**keys).address.url == "tcp://[::1]:6555"


@pytest.mark.parametrize("urls", [["a:1", "tcp://b"], "a:1, b", '["a:1", "b"]'], ids=str)
def test_a_list_has_an_address_for_each_node(urls):
    expected = Settings(Address("a", 1), later_addresses=(Address("b", 5555),))
    assert parse(server_urls=urls) == expected


@pytest.mark.parametrize("key", ["save_decode_cache", *(p + "save_decode_cache" for p in PREFIXES)])
def test_a_flag_may_be_a_boolean_a_word_or_a_number(key):
    for typed in False, "false", "False", " FALSE ", 0, "0", "no", "off":
        assert Settings.parse({key: typed}).save_decode_cache is False
    for typed in True, "true", "True", 1, "1", "yes", "on":
        assert Settings.parse({key: typed}).save_decode_cache is True


def test_numbers_may_be_strings_and_a_route_may_be_in_any_case():
    typed = parse(mq_timeout=" 2.5", heartbeat_interval="1", transport=" CUDA-IPC ")
    assert typed == Settings(Address("localhost", 5555), 2.5, 1, transport="cuda_ipc")


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        *(("port", bad, "port is .* 1 to 65535") for bad in ("http", 0, -1, 65536, 1.5, True, "")),
        *(
            ("host", bad, "host: .* write it like tcp://")
            for bad in ("", "5555", "grpc://box", "unix:///run/x", "a b", "[box]", ["a"], "a:-1")
        ),
        ("host", "box:" + "9" * 5000, "not a server address"),
        ("server_urls", "box:70000", "70000 is not a port"),
        ("server_urls", ["a:1", "b:70000"], "70000 is not a port"),
        ("server_urls", " , ", "names no server"),
        ("server_urls", '["a:1"', "a list of one"),
        *(("mq_timeout", bad, "seconds above 0") for bad in (0, -1, "nan", "inf", "5s", True, [])),
        ("heartbeat_interval", "soon", "heartbeat_interval is 'soon'"),
        ("save_decode_cache", "maybe", "true or false"),
        ("transport", "shm", "auto, cuda_ipc, mapped, ring"),
        ("autostart", True, "run `kvshm server`"),
        ("autostart", "true", r"kvshm\.serve"),
        ("transfer_intermediate_tensors", True, "KV alone"),
        ("prot", 1, r"did you mean lmcache\.mp\.port\?"),
        ("server_url", "box", r"did you mean lmcache\.mp\.server_urls\?"),
        ("autostart.server_arg", "", r"did you mean lmcache\.mp\.autostart\.server_args\?"),
        ("chunk_size", 256, "give the server --chunk-size"),
        ("zzz", 1, "'lmcache.mp.zzz' is not a setting; remove it"),
    ],
    ids=lambda part: str(part)[:24],
)
def test_a_bad_setting_names_its_fault_and_the_remedy(name, value, says):
    with pytest.raises(Error, match=says):
        parse(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "mp_transfer_mode": "engine_driven",
        "autostart": False,
        "autostart.server_args": "--l1-size-gb 20",
        "autostart.wait_timeout": 90,
        "isolated_ipc": True,
        "use_vmm_api": True,
        "eager_prefetch": True,
        "save_unfull_chunk": True,
        "nonblocking_lookup_status": True,
        "hash_algorithm": "blake3",
        "transfer_intermediate_tensors": False,
        "lazy_offload_policy": "FIFO",
        "lazy_offload_horizon_steps": 2.5,
        "lazy_offload_max_drain_per_step": 64,
        "lazy_offload_max_deferral_seconds": 0,
        "lazy_offload_threshold": 100,
        "lazy_offload_select_count": 10,
    }.items(),
)
def test_an_lmcache_key_with_no_effect_gets_one_line(name, value):
    (notice,) = parse(**{name: value}).notices
    assert notice.startswith(f"lmcache.mp.{name} is not needed: ")


@pytest.mark.parametrize(
    ("key", "says"),
    [
        ("port", "did you mean kvshm.port?"),
        ("lmcache.port", "did you mean kvshm.port?"),
        ("kvsmh.mq_timeout", "did you mean kvshm.mq_timeout?"),
        ("lmcache.max_local_cpu_size", "give the server --l1-size-gb"),
        ("other\nconnector", "'other\\nconnector' has no effect"),
    ],
)
def test_a_key_outside_our_prefixes_gets_a_line_and_no_effect(key, says):
    settings = Settings.parse({key: 1})
    assert settings.address.port == 5555
    assert [says in notice for notice in settings.notices] == [True]


def test_settings_that_disagree_are_never_settled_in_silence():
    with pytest.raises(Error, match="port is set twice"):
        Settings.parse({"kvshm.port": 1, "lmcache.mp.port": 2})
    assert Settings.parse({"kvshm.port": 1, "lmcache.mp.port": "1"}).address.port == 1
    for other in {"port": 2}, {"host": "b"}, {"host": "a:2"}:
        (notice,) = parse(server_urls="a:1", **other).notices
        assert "tcp://a:1 is the one in use" in notice


def test_request_options_take_either_prefix_and_the_stricter_value():
    params = {"lmcache.skip_load": "True", "kvshm.skip_load": 0, "do_remote_decode": True}
    params |= {"lmcache.max_offload_tokens": "512", "kvshm.max_offload_tokens": 1024}
    assert RequestOptions.parse(params) == RequestOptions(False, True, 512)


def test_a_misspelt_request_option_is_refused_with_a_suggestion():
    with pytest.raises(Error, match=r"did you mean kvshm\.skip_save\?"):
        RequestOptions.parse({"kvshm.skip_sav": True})


def test_cached_token_stats_gets_one_line_however_many_requests_ask(caplog):
    for _ in range(3):
        assert RequestOptions.parse({"cached_token_stats": True}) == RequestOptions()
    assert caplog.text.count("--enable-prompt-tokens-details") == 1


@pytest.mark.parametrize("installed", [True, False])
def test_lmcaches_name_is_taken_when_it_is_absent_or_the_variable_says_so(
    installed, monkeypatch, tmp_path
):
    if installed:
        (tmp_path / "lmcache.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
    for value, expected in ("", not installed), ("1", True), (" True", True), ("0", False):
        monkeypatch.setenv("KVSHM_REPLACE_LMCACHE", value)
        assert names.replaces_lmcache() is expected
    monkeypatch.setenv("KVSHM_REPLACE_LMCACHE", "please")
    with pytest.raises(Error, match="KVSHM_REPLACE_LMCACHE is 'please'"):
        names.replaces_lmcache()


def test_only_the_supported_vllm_releases_pass():
    for version in "0.26.0+cpu", "0.33.1rc2.dev5", "0.36.9", "0.38.1":
        check_version(version)
    for version in "0.25.9", "0.4.0", "0.39.0", "1.32.0", "dev":
        with pytest.raises(Error, match=r"supports vLLM 0\.26 to 0\.36.*KVSHM_UNTESTED_VLLM=1"):
            check_version(version)

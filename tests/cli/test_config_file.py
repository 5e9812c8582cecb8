"""`--config FILE`."""

import re

import pytest
import yaml

from rimuru.cli import bench
from rimuru.cli.main import build_parser, main
from tests.support.serving import ROOT

CLEAN = """\
model: org/m
max-model-len: 32K
served-model-name: [a, b]
api-key: sk-secret
enable-prefix-caching: false
hf-overrides:
  rope_theta: 1e6
default-chat-template-kwargs:
  enable_thinking: false
  mood: "1"
allowed-origins: ["*"]
"""
FLAGS = """org/m --max-model-len 32K --served-model-name a b --api-key sk-secret --no-enable-prefix-caching
    --default-chat-template-kwargs '{"enable_thinking": false, "mood": "1"}' --allowed-origins '["*"]'"""


@pytest.fixture
def flag(tmp_path):
    def write(content):
        (file := tmp_path / "config.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return f"--config={file}"

    return write


def parsed(*words):
    return build_parser().parse_args(words)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\n# Ours\n\n"
        + CLEAN.replace("max-model-len", "Max_Model_Len").replace("org/m", "org/m\xa0 # it"),
        CLEAN.replace("enable-prefix-caching: false", "no-enable-prefix-caching: Yes"),
        CLEAN.replace(
            ":\n  enable_thinking: false\n ", ".enable_thinking: no\ndefault-chat-template-kwargs:\n "
        ),
        CLEAN.replace(" [a, b]", "\n- a\n- 'b'") + "quantization: null\nenforce-eager: false\nhf-token: true",
    ],
)
def test_a_file_means_what_its_flags_do_however_it_was_saved(launch, flag, content):
    assert launch(flag(content)) == launch(FLAGS)


def test_values_stay_as_they_were_written(flag):
    args = parsed("serve", flag("model: no\nrevision: 0123\napi-key: [1_000, -a]\nserved-model-name: 1.10"))
    assert (args.model, args.revision, args.served_model_name) == ("no", "0123", ["1.10"])
    assert args.api_key == ["1_000", "-a"]
    assert parsed("serve", flag(CLEAN)).hf_overrides == {"rope_theta": 1e6}


def test_a_tilde_is_the_home_folder(flag, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parsed("serve", "m", flag("api-key-file: ~/keys")).api_key_file == tmp_path / "keys"
    assert main(["run-batch", "m", flag("input-file: ~/in\noutput-file: ~/out")]) == 1
    assert f"Cannot read {tmp_path / 'in'}" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["{} other {}", "other {1} {0}"])
def test_the_command_line_comes_first(launch, flag, line):
    typed = "--api-key k --enable-prefix-caching --default-chat-template-kwargs.mood 2 --load-format auto"
    config, settings = launch(line.format(flag(CLEAN + "load-format: dummy").replace("=", " "), typed))
    assert (settings.model, settings.api_keys, config.enable_prefix_caching) == ("other", ("k",), True)
    assert settings.default_chat_template_kwargs == {"enable_thinking": False, "mood": 2}
    assert config.max_model_len == 32768


def test_vllm_s_settings_are_judged_as_its_flags_are(launch, flag, caplog, capsys):
    assert launch("m " + flag("trust-remote-code: true\nenable-lora: false\nmedia-io-kwargs: {video: 0}"))
    assert len(caplog.messages) == 3
    assert launch("m " + flag("enable-lora: true")) is None
    assert "--enable-lora is refused" in capsys.readouterr().err


def test_a_batch_and_a_benchmark_read_it_too(flag):
    args = parsed("run-batch", "-o", "out", flag(CLEAN + "input-file: in"))
    assert (args.model, args.input_file, args.max_model_len) == ("org/m", "in", 32768)
    _, config = bench._check_serve_flags(parsed("bench", "m"), [flag("max-num-seqs: 3")])
    assert config.max_num_seqs == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            "max-model-length: 9",
            "line 2: max-model-length: there is no such setting: did you mean max-model-len",
        ),
        ("config: other.yaml", "no such setting"),
        ("api_key: other", "line 1 sets it too"),
        ("enable-log-requests: true\ndisable-log-requests: true", "line 2 sets it too"),
        ("api-key-file:", "no value"),
        ("override-generation-config:\n  temperature:", "line 3 has no value"),
        ("port: http", "is not a port"),
        ("max-num-seqs: 1,000", "invalid int"),
        ("enforce-eager: 0", "true or false"),
        ("host: [a, b]", "give one value"),
        ("allowed-hosts: []", "give one value"),
        ("host.name: a", "no JSON object"),
        ("hf-overrides: {a: 1, a: 2}", "a key twice"),
        ("hf-token: !ENV sk-secret", "line 2: aliases"),
        ("hf-token: ${TOKEN:-sk-secret}", "line 2: hf-token: variables are not expanded"),
        ("served-model-name: [a, '$NAME']", "variables are not expanded"),
        ("repack-dir: $HOME/experts", "variables are not expanded"),
        ("host: &a a\nrevision: *a", "line 3: aliases"),
        ("\thf-token: sk-secret", "line 2, column 1"),
        ("---\nport: 1", "not one YAML document"),
        ("port: \0", "control character"),
        ("hf-overrides: " + "[" * 600 + "]" * 600, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_doubtful_file_is_refused_with_its_line_and_without_its_keys(flag, capsys, content, cause):
    with pytest.raises(SystemExit, match="2"):
        parsed("serve", "m", flag(f"api-key: sk-secret\n{content}"))
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "sk-secret" not in line


def test_there_is_one_file_with_settings_and_a_model(flag, capsys):
    for content, more, cause in (
        ("# nothing", [], "holds no settings"),
        ("port=1", [], "holds no settings"),
        ("port: 1", [], "required: MODEL"),
        (CLEAN, ["--config", "other"], "2 times"),
    ):
        with pytest.raises(SystemExit, match="2"):
            parsed("serve", flag(content), *more)
        assert cause in capsys.readouterr().err


def test_the_manual_s_and_the_kubernetes_example_s_files_are_read(launch, flag):
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/flags.md").read_text(), re.DOTALL)
    assert launch(flag(example))[1].override_generation_config == {"temperature": 0.6}
    objects = {
        each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    }
    _, settings = launch(flag(objects["ConfigMap"]["data"]["config.yaml"]))
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    assert settings.shutdown_timeout < pod["terminationGracePeriodSeconds"]
    mounts = {each["name"]: each["mountPath"] for each in pod["containers"][0]["volumeMounts"]}
    assert str(settings.api_key_file.parent) == mounts["keys"]

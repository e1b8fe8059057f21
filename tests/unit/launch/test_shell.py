import json
import os
import subprocess
import sys

import pytest

from dsv4_patch.launch.options import Unresolved
from dsv4_patch.launch.shell.interpreter import LARGEST_SCRIPT, Script, ScriptError
from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.launch.shell.unknown import readable

TP = "--tensor-parallel-size"


@pytest.fixture
def read(tmp_path):
    def read(text, *arguments, **environment):
        (tmp_path / "run.sh").write_bytes(text.encode())
        return Script.read(tmp_path / "run.sh", environment, arguments)

    return read


@pytest.fixture
def launch(read):
    def launch(*given, **environment):
        (command,) = read(*given, **environment).commands
        return Launch(command, [TP, "--data-parallel-size", "--data-parallel-size-local"])

    return launch


def random_script(rng):
    names = ("A", "B", "C")

    def word():
        name, other = rng.choice(names), rng.choice(names)
        forms = (
            *("x", "7", "a/b.c", "'p q'", "'{\"k\": 1}'", '"r s"', '"\\"é\\" \\$"', "t\\ u", '""'),
            *(f"${{{name}}}", f'"${name}"', f'" ${name} ${{{other}}}\n"', f'"${{{name}:-d}}"'),
            *(f"${{{name}:+${other}}}", f'"${{{name}-e}}"', "$((2 * (N + $N) / 3))", '"$1"'),
        )
        return "".join(rng.choices(forms, k=rng.randint(1, 3)))

    def line():
        name = rng.choice(names)
        forms = (
            *(f"{name}={word()}", f"export {name}={word()}", f"{name}+={word()}", "# vllm serve"),
            *(f"export {name}", f"unset {name}", f"( {name}=inner )", f"L+=({word()} {word()})"),
            *(f"declare -x {name}={word()}", f"cd . && {name}={word()}"),
        )
        return rng.choice(forms)

    words = [rng.choice((word(), word(), '"${L[@]}"', '"$@"')) for _ in range(5)]
    command = rng.choice(("", f"B={word()} ", "nohup ", "env C=9 ")) + "vllm serve "
    ending = rng.choice(("", " 2>&1 | cat", " &\nwait", " 2>/dev/null z"))
    lines = ("A=1 B='2 3' C= N=5", "L=()", *(line() for _ in range(6)))
    return "\n".join((*lines, command + " \\\n  ".join(words) + ending))


def test_random_scripts_give_what_bash_gives(read, rng, tmp_path):
    program = tmp_path / "vllm"
    seen = "[sys.argv[2:], {k: v for k, v in os.environ.items() if k in ('A', 'B', 'C')}]"
    program.write_text(f"#!{sys.executable} -IS\nimport json, os, sys; print(json.dumps({seen}))")
    program.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "LC_ALL": "C.UTF-8"}
    for _ in range(40):
        (command,) = read(text := random_script(rng), "one two", "3").commands
        bash = ("bash", tmp_path / "run.sh", "one two", "3")
        real = subprocess.run(bash, env=environment, capture_output=True, check=True).stdout
        assert [command.arguments, command.scope.passed_on()] == json.loads(real), text


def test_nothing_is_run_and_what_is_unknown_is_said(launch, tmp_path):
    found = launch(f"touch {tmp_path}/a; N=$(touch {tmp_path}/b); vllm serve $M -tp $N --x `id`")
    assert [each.name for each in tmp_path.iterdir()] == ["run.sh"]
    assert readable(found.model) == "$M"
    with pytest.raises(Unresolved, match="touch"):
        found.get(TP)


@pytest.mark.parametrize(
    "before",
    [
        "N=2; if [ -e x ]; then N=4; fi",
        "if a; then N=2; elif b; then N=2; else N=4; fi",
        "N=2; test -e x && N=4",
        "N=2; case $1 in a) N=4;; esac",
        "for N in 1 2; do :; done",
        "N=2; read N",
        "source missing.sh; N=${N:-2}",
        "N=${X%%.*}",
        "N=$((1 / 0))",
        "N=ab; " + "N=$N$N; " * 60,
    ],
)
def test_a_value_that_depends_on_running_is_not_guessed(launch, before):
    with pytest.raises(Unresolved):
        launch(f"{before}\nvllm serve m -tp $N").get(TP)


@pytest.mark.parametrize(
    "text",
    [
        "if a; then N=4; else N=4; fi; vllm serve m -tp $N",
        'start() { local n=$1; exec vllm serve m --tensor_parallel_size="$n"; }; start 4',
        "bash -c 'vllm serve m --tensor-parallel 4'",
        "C='vllm serve m -tp 4'; eval \"$C\"",
        "C='vllm serve m -tp 4'; echo vllm serve; pkill -f 'vllm serve'; $C > log 2>&1 &",
        "docker run -e A=1 image numactl -N0 /usr/bin/vllm serve m -tp 4",
        "python3 -m vllm.entrypoints.openai.api_server --model m -tp ${N:-4}",
        "\ufeff#!/bin/bash\r\n# 启动\r\nvllm serve m \\\r\n -tp 4 \\\r\n",
    ],
)
def test_the_ways_to_start_it(launch, text):
    found = launch(text)
    assert (found.model, found.number(TP, 1), found.gaps) == ("m", 4, [])


def test_sourced_files_and_yaml_are_read(launch, tmp_path):
    (tmp_path / "env.sh").write_text("set -a\nA=1\nset +a\nB=2")
    (tmp_path / "c.yaml").write_text("port: 1\ntensor_parallel_size: 2\nx-config: {k: 3}")
    found = launch(
        f". env.sh; . /cann/set_env.sh; cd {tmp_path}; vllm serve m --config c.yaml --port 9"
    )
    assert (found.variables, found.unexported, found.gaps) == ({"A": "1"}, {"B"}, [])
    assert [found.get(each) for each in ("--port", TP, "--x-config.k")] == ["9", "2", 3]


def test_an_array_keeps_what_every_branch_has(launch):
    found = launch('A=(-tp 4); if x; then A+=(--enforce-eager); fi; vllm serve m "${A[@]}"')
    assert (found.get(TP), found.gaps) == ("4", ["$A"])


def test_json_keeps_what_is_known(launch):
    found = launch("""vllm serve m --a '{"k": '$K', "s": "x'$K'", "n": 2}' --b.c.d 3 $MORE""")
    assert (found.get("--a.n"), found.get("--b.c.d"), found.gaps) == (2, 3, ["$MORE"])
    for key in "ks":
        with pytest.raises(Unresolved):
            found.get(f"--a.{key}")


@pytest.mark.parametrize("middle", ["\\ \n", "\n", "\\\n# --old \\\n", "\\\n\n", "\\ # why\n"])
def test_a_broken_continuation_is_found(read, middle):
    script = read(f"vllm serve m {middle} --port 1\n")
    assert list(script.stranded.values()) == ["--port"]
    assert "--port" not in script.commands[0].arguments


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no `vllm serve`"),
        ("echo 'open\nvllm serve m", "line 1 cannot be parsed"),
        ("v\0l\0", "UTF-8"),
        ("#" * (LARGEST_SCRIPT + 1), "KiB"),
        ("f() { f; }; f", "calls itself"),
        ("".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }}\n" for n in range(40)) + "f0", "steps"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_followed_is_named(read, text, cause):
    with pytest.raises(ScriptError, match=cause):
        read(text)

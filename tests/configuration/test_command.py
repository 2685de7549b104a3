import subprocess
import sys
from pathlib import Path

import pytest

from voltray import ConfigError
from voltray.cli.loading import load_pipeline
from voltray.testing import run

CLASS = """
    from voltray import sinks, sources

    class GreetingPipeline:
        def define(self, pipeline):
            greeting = pipeline.config.get("greeting", "unset")
            pipeline.consume_from_source(sources.collection([greeting])).terminate_with_sink(sinks.stdout())
    """
SCRIPT = """
    from voltray import Pipeline, sinks, sources

    pipeline = Pipeline("script", {"greeting": "own", "name": "script"})
    print("starting")
    words = [pipeline.config["greeting"], pipeline.config["name"]]
    pipeline.consume_from_source(sources.collection(words)).terminate_with_sink(sinks.stdout()).execute()
    open("went-on", "w")
    """


def voltray(*arguments):
    return subprocess.run([sys.executable, "-m", "voltray", *arguments], capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize("target", [None, "hello.py", "hello", "hello:GreetingPipeline", "hello.GreetingPipeline"])
def test_each_way_to_name_a_pipeline(write, capsys, target):
    write("hello.py", CLASS)
    run(load_pipeline(target, write("c.yaml", "className: hello.GreetingPipeline\ngreeting: hi\n")))
    assert capsys.readouterr().out == "hi\n"


def test_code_is_found_beside_the_configuration_and_on_cp(write, capsys, monkeypatch, caplog):
    write("conf/beside.py", CLASS)
    write("lib/listed.py", CLASS)
    monkeypatch.setenv("CP", "target/old.jar:lib")
    monkeypatch.setenv("JAVA_OPTS", "-Xmx1g '-Dgreeting=from java'")
    run(load_pipeline(None, write("conf/c.yaml", "className: beside.GreetingPipeline")))
    run(load_pipeline("listed.GreetingPipeline", None, None, ["greeting=a=b"]))
    assert capsys.readouterr().out == "from java\na=b\n"
    assert "old.jar, which has no effect" in caplog.text


def test_a_script_that_executes_is_handed_to_the_command_with_its_settings(write, capsys):
    pipeline = load_pipeline(str(write("script.py", SCRIPT)), write("c.yaml", "greeting: from the command\n"))
    assert not Path("went-on").exists()
    run(pipeline)
    assert capsys.readouterr() == ("from the command\nscript\n", "starting\n")


def test_a_property_may_name_the_definition(write, capsys):
    write("p.yml", "source: {collection: {elements: [x]}}\nsink: stdout\n")
    run(load_pipeline(None, None, None, ["voltsp.pipeline.definitionFile=p.yml"]))
    assert capsys.readouterr().out == "x\n"


@pytest.mark.parametrize(
    ("target", "config", "message"),
    [
        (None, "a: 1\nclassName: hello.GretingPipeline", r'c\.yaml:2: hello has no "Greting.*mean "GreetingPipeline"'),
        (None, "className: com.example.Mine", r"c\.yaml:1: cannot find.*Java class must be written again"),
        (None, "classname: hello", r'c\.yaml:1: nothing reads "classname"; did you mean "className"'),
        (None, "", "name a pipeline"),
        ("helo.py", "", r'no file helo\.py; did you mean "hello\.py"'),
        ("c.yaml", "className: hello", "is a configuration file, not a pipeline: give it with -c"),
        ("absent.yaml", "", r"cannot read absent\.yaml"),
    ],
)
def test_a_pipeline_that_cannot_be_found(write, target, config, message):
    write("hello.py", CLASS)
    with pytest.raises(ConfigError, match=message):
        load_pipeline(target, write("c.yaml", config))


def test_a_typo_stops_the_command_before_ray_is_imported(write):
    write("hello.py", CLASS)
    write("c.yaml", "className: hello.GreetingPipeline\nsink:\n  stdout:\n    fromat: json\n")
    program = "import atexit, sys; atexit.register(lambda: print('ray' in sys.modules)); import voltray.__main__"
    done = subprocess.run([sys.executable, "-c", program, "-c", "c.yaml"], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (2, "False\n")
    assert done.stderr == 'c.yaml:4: sink "stdout" has no option "fromat"; did you mean "format"?\n'


def test_check_draws_the_plan(write):
    write("p.yaml", "source: {collection: {elements: [1]}}\nprocessors:\n- filter: value > ${least}\nsink: stdout\n")
    done = voltray("check", "p.yaml", "--system-property", "least=0", "--configSecure", write("s.yaml", ""))
    assert done.returncode == 0, done.stderr
    assert [line.split(":")[0].strip(" └─") for line in done.stdout.splitlines()] == [
        "pipeline p",
        "source collection",
        "filter",
        "sink stdout",
    ]


def test_voltsps_command_line_runs_scripts_on_ray_and_keeps_secrets(write):
    write("pipelines/helpers.py", "def shout(text):\n    return text.upper()\n")
    write(
        "pipelines/p.yaml",
        """
        source:
          collection:
            elements: ["${word}", "${token}"]
        processors:
          - python: helpers:shout
          - python:
              script: |
                import logging
                from dataclasses import dataclass

                @dataclass
                class Word:
                    text: str

                def process(text):
                    logging.getLogger("mine").info("saw %s", text)
                    return Word(text if text == "HELLO" else int(text))
          - javascript: "word => word.text + '!'"
        sink: stdout
        logging: {loggers: {mine: INFO}}
        onError:
          deadLetter: stdout
          handler: "lambda letter: letter.error"
        """,
    )
    flags = ["-cs", write("s.yaml", "token: hunter22"), "-l", "license.xml", "--system-property", "word=hello"]
    done = voltray(*flags, "-p", "1", "--debug", "pipelines/p.yaml")
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["HELLO!", "ValueError: invalid literal for int() with base 10: '***'"]
    assert "saw ***" in done.stderr
    assert "hunter22" not in done.stderr.lower()

"""A secret whose name stands on an earlier line is masked, and an ordinary next line is not."""

import json
import pprint

import pytest
import yaml

from firstfault_engine.privacy.secrets import Secrets
from reading.helpers import FAILED_RUN, lines_of, report_of

WORDS = "horse " * 40 + "cart"
WRAPPED = [
    "db:\n  password:\n    horse\n  port: 1",
    "password:\n  horse battery staple",
    "password:\n\n  Horse",
    "hub_token:\n  horsehorse",
    "passwords:\n- a1B2horse3C4d5E6f7\n- horse9Z8y7X6w5V4u3",
    "password: |\n  horse: one\n\n  horse (two)\nuser: me",
    "api_key: >-\n  horse and\n  horse",
    '{\n  "password":\n    "horse",\n  "user": "me"\n}',
    '"apiKey" :\n"horse"',
    'PASSWORD = (\n    "horse"\n    "horse"\n)',
    "python t.py --db-password \\\n  horse --lr 3",
    "python t.py --db-password \\\n> horse",
    "DB_PASSWORD=\\\nhorse python t.py",
    "DB_PASSWORD=ab\\\nhorse",
    "docker login \\\n  -u me \\\n  -p \\\n  horse",
    "Password:\nhorse",
    "[sudo] password for me: \nHorse-7",
    "Enter passphrase for key '/home/me/id':\nhorse",
    "Enter your token (input will not be visible):\na1B2horse3C4d5E6f7",
    yaml.safe_dump({"db": {"password": WORDS, "user": "me"}}),
    yaml.safe_dump({"secret": f"{WORDS}: #"}),
    yaml.safe_dump({"password": "horse\nhorse"}, default_style="|"),
    pprint.pformat({"db": {"password": WORDS, "user": "me"}}),
]
ORDINARY = [
    "Password:\nKilled",
    "Password:\nPermission denied, please try again.",
    "Password:\n  Permission denied, please try again.",
    "Password:\nEOFError",
    "Password:\n" + FAILED_RUN,
    'Password:\n  File "train.py", line 3, in <module>',
    "password:\nuser: me",
    "password:\nhost:\n  example",
    "password:\n  null",
    "HF_TOKEN=\nHOME=/home/me",
    "token:\n  type: wordpiece\n  vocabulary:\n    bert-base-uncased",
    '"token":\n  {\n    "kind": "wordpiece"',
    '"password":\n  "required": true',
    "pad_token:\n  <|endoftext|>",
    "Next token:\nsomething",
    "Missing keys:\n  encoder.layer1.weight",
    "Unable to locate credentials:\n  run aws configure",
    "Loading the token file from:\n/data/tokens.bin",
    "if not password:\n    ask_again",
    "    for word in password:\n        yield word",
    "python t.py --use_auth_token \\\n  --epochs 3",
    "python t.py --tokenizer bert \\\n  data/train.json",
    "['password',\n 'username']",
    "wrong password\nreconnecting",
    "password: |\nnothing",
    'Password:\n"C:' + "\\runs" * 60 + '" is missing',  # each backslash must be read in one way only
]
PREFIXES = ["", "[rank3]: ", "[default0]:", "2026-01-01 10:00:07,123 INFO ", "0: "]


def behind(prefix, text):
    return "".join(f"{prefix.replace('7', str(number % 10))}{line}\n" for number, line in enumerate(text.splitlines()))


@pytest.mark.parametrize("text", WRAPPED)
def test_the_value_is_masked_as_a_log_is_read_and_in_a_stored_text(text):
    for log in (behind(prefix, text) for prefix in PREFIXES):
        masked = Secrets().mask(log)
        assert "horse" not in (masked + "".join(line.raw for line in lines_of(log))).lower(), log
        assert masked == Secrets().mask(masked)
        assert [word for word in ("user", "port", "--lr") if word in log and word not in masked] == []


@pytest.mark.parametrize("text", ORDINARY)
def test_an_ordinary_next_line_stays(text):
    for log in (behind(prefix, text) for prefix in PREFIXES):
        assert Secrets().mask(log) == log


def test_ranks_that_dump_in_turn_and_records_of_a_container():
    ranks = "".join(f"[rank{rank}]: {line}\n" for line in ("password:", "  horse") for rank in range(3))
    records = "".join(json.dumps({"log": f"{line}\n", "stream": "stdout"}) + "\n" for line in ("password:", "  horse"))
    for log in (ranks, records):
        assert "horse" not in report_of(log + FAILED_RUN).model_dump_json()


@pytest.mark.parametrize("name", ["password", "db_password"])  # the second is kept for looking like a setting
def test_the_value_is_masked_wherever_the_lines_that_are_read_begin_or_end(name):
    filler = "just one more line\n"
    for distance in (0, 98, 99, 100, 101, 394, 395, 396, 397, 399, 400):
        for ending in (FAILED_RUN, ""):
            log = f"{filler * 6000}{name}:\n  horse\n{filler * distance}{ending}"
            assert not [line for line in lines_of(log) if "horse" in line.raw], distance


def test_a_name_at_the_end_of_one_text_says_nothing_of_another():
    secrets = Secrets()
    assert [secrets.mask(text) for text in ("Password:", "job2.log")] == ["Password:", "job2.log"]

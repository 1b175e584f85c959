"""A message in a code page of another script cannot be read, and a log that ends with one is not called healthy."""

import pytest

import firstfault

START = "Running on local URL:  http://0.0.0.0:7860\n"
CHINESE = "'torchrun' 不是内部或外部命令，也不是可运行的程序\n或批处理文件。\n"


def report_on(folder, data):
    (folder / "job.log").write_bytes(data)
    return firstfault.diagnose([folder / "job.log"])


@pytest.mark.parametrize(
    "data", [CHINESE.encode(), CHINESE.encode("gbk"), CHINESE.encode("gbk").decode(errors="replace").encode()]
)
def test_a_missing_command_is_known_by_its_quoted_name(tmp_path, data):
    cause = report_on(tmp_path, START.encode() + data).cause
    assert (cause.id, "torchrun" in cause.fix[0]) == ("command-not-found", True)


@pytest.mark.parametrize(
    ("text", "encoding", "is_trouble"),
    [
        ("Системе не удается найти указанный путь.\n", "cp866", True),
        ("系统找不到指定的路径。\n\nC:\\work>", "gbk", True),
        ("Modèle enregistré à côté des données.\n", "cp1252", False),
        ("100%|████████████████████████████████| 9/9\n", "cp437", False),
        ("Загрузка данных завершена\nstep 1\nstep 2\nstep 3\n", "cp1251", False),
    ],
)
def test_only_a_lost_message_at_the_end_is_a_sign_of_trouble(tmp_path, text, encoding, is_trouble):
    assert report_on(tmp_path, (START + text).encode(encoding)).shows_trouble == is_trouble

import pytest

from firstfault_engine.model.report import Cause, Evidence, Excerpt, ExcerptFile, Location, Report, Trace
from firstfault_engine.privacy.anonymize import anonymize


def report_quoting(*texts):
    cause = Cause(
        id="marie-fault",
        category="network",
        title="gpu-a07 cannot be reached",
        explanation="Ask marie. torch 2.5.1, cuDNN version 9.1.0.70 on cuda:0 of an A100.",
        confidence="likely",
        host="gpu-a07.cluster.example.org",
        location=Location(path="/home/marie/proj/train.py", line=3),
        evidence=[Evidence(source="/home/marie/job.log", line=1, text=text) for text in texts],
    )
    return Report(verdict="failure", cause=cause, environment={"cudnn": "9.1.0.70"})


def test_names_are_replaced_alike_everywhere():
    report = report_quoting("gpu-a07:12:13 [0] NCCL WARN 10.2.7.40 and 10.2.7.41, 10.2.7.40 again, not 127.0.0.1")
    cause = anonymize(report).cause
    assert (cause.host, cause.title) == ("host-1", "host-1 cannot be reached")
    assert (
        cause.evidence[0].text == "host-1:12:13 [0] NCCL WARN address-1 and address-2, address-1 again, not 127.0.0.1"
    )
    assert (cause.location.path, cause.evidence[0].source) == ("/home/user-1/proj/train.py", "/home/user-1/job.log")
    assert cause.explanation == "Ask user-1. torch 2.5.1, cuDNN version 9.1.0.70 on cuda:0 of an A100."
    assert (cause.id, anonymize(report).environment) == ("marie-fault", {"cudnn": "9.1.0.70"})
    assert report.cause.host.startswith("gpu-a07")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (r'File "C:\Users\Jan Novak\train.py"', "Novak"),
        ("/tmp/torchinductor_pavel/a.py", "pavel"),
        ("(env) pavel@zeus:~/proj$ python train.py", "pavel"),
        ("(env) pavel@zeus:~/proj$ python train.py", "zeus"),
        ("mail to p.novak@example.org", "novak"),
        ("  host      : zeus", "zeus"),
        ("*** JOB 7 ON zeus CANCELLED AT 2025-05-06T06:00:17 ***", "zeus"),
        ("srun: error: cn-204: task 5: Killed", "cn-204"),
        ("while trying to connect to (zeus, 12355).", "zeus"),
        ("[pod/lm-sft-2/trainer] failed", "lm-sft-2"),
        ("Connection closed by peer [fe80::a00:27ff:fe4e:66a1]:3390", "fe4e"),
        ('File "/users/9/pavel/a.py"', "pavel"),
        ("/mnt/lustre/pavel/proj/a.py", "pavel"),
        ("/gpfs/pavel", "pavel"),
        ("/gpfs/fs1/scratch/vision/pavel/a.py", "pavel"),
        ("/home/users/vision/pavel/a.py", "pavel"),
        ("/lustre/fsw/portfolios/nlp/users/pavel/a.py", "pavel"),
        ("/work/04321/pavel/a.py", "pavel"),
        ("/global/homes/p/pavel/a.py", "pavel"),
        ("--out=/data2/pavel/runs", "pavel"),
        ("/mnt/petrelfs/pavel.novak/miniconda3/lib/a.py", "novak"),
        ("cannot open /home/pavel.li", "pavel"),
        ("/usr/local/google/home/pavel/a.py", "pavel"),
        ("ls ~pavel/runs", "pavel"),
        ("/home/Павел/a.py", "Павел"),
        ("/mnt/lustre/张伟/a.py", "张伟"),
        ("/Users/émile/a.py", "mile"),
        ("C:/Users/Jan Novak/a.py", "Novak"),
        ("/mnt/c/Users/Jan Novak/a.py", "Novak"),
        (r"D:\\pavel\\proj\\a.py", "pavel"),
        ("/pscratch/sd/p/pavel/a.py", "pavel"),
        ("/oak/uni/groups/smith/pavel/a.py", "pavel"),
        ("/lustre/orion/csc569/scratch/pavel", "pavel"),
        ("/var/scratch/pavel/a.py", "pavel"),
        ("/opt/pavel/miniconda3/bin/python", "pavel"),
        ("/mnt/lustre/pavel.doe", "pavel"),
        ("s3://bucket/users/pavel/a.pt", "pavel"),
        (r"\\fs01\home\pavel", "pavel"),
        ("PATH=/usr/bin:/home/pavel/bin", "pavel"),
        ("/scratch/pavel/a.pt: quota exceeded for pavel, see run_pavel.log", "pavel"),
        ("host: zeus, then zeus.corp.example.com", "corp"),
        ("SLURM_JOB_USER=pavel", "pavel"),
        ("mail to P.Novak@Example.ORG", "Novak"),
        ("from AA:BB:CC:DD:EE:0F", "BB:CC"),
        ("from AA-BB-CC-DD-EE-0F", "BB-CC"),
        ("peer [FE80::A00:27FF:FE4E:66A1]:3390", "FE4E"),
        ("connect to ::ffff:10.2.7.40 failed", "10.2.7.40"),
    ],
)
def test_name_is_found(text, name):
    assert name not in anonymize(report_quoting(text)).model_dump_json()


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("/usr/lib/python3.11/site-packages/peft/a.py", "/usr/lib/python3.11/site-packages/peft/a.py"),
        ("/home/marie/.conda/envs/lm/lib/peft/a.py", "/home/user-1/.conda/envs/lm/lib/peft/a.py"),
        ("https://pytorch.org/docs/stable/a.html 5/8 it/s", "https://pytorch.org/docs/stable/a.html 5/8 it/s"),
    ],
)
def test_what_names_nobody_stays(text, left):
    assert anonymize(report_quoting(text)).cause.evidence[0].text == left


def test_a_folder_that_is_a_plain_word_stays_in_the_advice():
    cause = anonymize(report_quoting("/data/version/x.pt")).cause
    assert (cause.evidence[0].text, "cuDNN version" in cause.explanation) == ("/data/folder-1/x.pt", True)


def test_a_project_hidden_in_the_error_is_hidden_in_its_trace_and_code():
    report = report_quoting("/scratch/pavel/moonshot/train.py")
    frame = Location(path="train.py", line=3, code="moonshot.load()")
    report.cause.trace = Trace(message="ValueError: no split in moonshot", frames=[frame])
    report.cause.patch = "-moonshot.load()\n+moonshot.load(split)"
    assert "moonshot" not in anonymize(report).model_dump_json()


@pytest.mark.parametrize(
    ("source", "left"),
    [
        ("zeus.log", "name-1.log"),
        ("logs/train_cn-204_rank3.log", "logs/train_name-1_rank3.log"),
        ("zeus/stderr.log", "name-1/stderr.log"),
        ("node042.err", "name-1.err"),
        ("runs/events.out.tfevents.1700000000.ip-10-0-1-5.77.0", "runs/events.out.tfevents.1700000000.name-1.77.0"),
        ("slurm-4711.out", "slurm-4711.out"),
        ("terminal", "terminal"),
    ],
)
def test_a_host_that_is_only_in_a_logs_name_is_hidden(source, left):
    excerpt = Excerpt(command=f"python train.py > {source}", files=[ExcerptFile(source=source, lines=[])])
    report = anonymize(Report(verdict="inconclusive", excerpt=excerpt, notes=[f"Read {source}."]))
    assert (report.excerpt.files[0].source, report.notes) == (left, [f"Read {left}."])
    assert report.excerpt.command == f"python train.py > {left}"

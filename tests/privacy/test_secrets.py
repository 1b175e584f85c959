import random
import re
import string

import pytest

import firstfault
from firstfault_engine.privacy.secrets import Secrets
from reading.helpers import FAILED_RUN, lines_of, report_of

SECRET = "Zq7" * 12


@pytest.mark.parametrize(
    "form",
    [
        "using hf_{}",
        "key sk-proj-{}",
        "ghp_{}",
        "export WANDB_API_KEY={}",
        "AWS_SECRET_ACCESS_KEY: {}",
        "python train.py --hf_token {} --fp16",
        "python train.py --hub-token={}",
        "['python', 'train.py', '--token', '{}']",
        "{{'password': '{} and more', 'user': 'a'}}",
        '{{"api_key": "{}"}}',
        "Namespace(use_auth_token='{}', lr=0.1)",
        "  wandb_api_key ................ {}",
        "cloning https://oauth2:{}@example.org/a.git",
        "redis://:{}@10.0.0.1:6379",
        "https://example.org/a?X-Amz-Signature={}&b=1",
        "Authorization: Bearer {}",
        "+ wandb login {}",
        '    login(token="{}")',
        "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{}",
        "[rank2]: step 5 loss nan token={}",
        "hf_token     : {}",
        "wandb_key\t{}",
        "api_key      {}",
        "│ hub_token │ {} │",
        "+logger.wandb.key={}",
        "trainer.logger.api.token: {}",
        "MY_SERVICE_KEY={}",
        "SECRET_KEY_BASE={}",
        "HF_TOKEN_WRITE={}",
        "apiKey => {}",
        "X-Api-Key: {}",
        "Incorrect API key provided: {}.",
        "machine example.org login me password {}",
        "<password>{}</password>",
        '{{\\"client_secret\\": \\"{}\\"}}',
        '{{"name": "DB_PASSWORD", "value": "{}"}}',
        'os.environ["HF_TOKEN"] = "{}"',
        'os.environ.setdefault("WANDB_API_KEY", "{}")',
        'API_KEY: str = "{}"',
        "DefaultEndpointsProtocol=https;AccountKey={}==;EndpointSuffix=x",
        "'text\\nhf_{}'",
        "hf_oauth_{}",
        "runs/hf_{}/job.log",
        "nvapi-{}",
        "somenewvendor_live_{}",
        "a bare {} word",
        "Invalid token '{}' for user bob",
        "--wandb_api {}",
        "vendor_token={}",
        "Cookie: theme=dark; session={}",
        "https://discord.com/api/webhooks/1/{}",
        "HF_\x1b[0mTOKEN=\x1b[1m{}",
    ],
)
def test_secret_is_masked(form):
    (line,) = lines_of(form.format(SECRET))
    assert "***" in line.text
    assert "Zq7" not in line.raw + line.text


@pytest.mark.parametrize(
    "text",
    [
        "eos_token='<|endoftext|>', pad_token=endoftext, pad_token_id=50256, max_tokens=4096",
        "hub_token=<HUB_TOKEN>, use_auth_token=True, token=None",
        "KeyError: 'model.embed_tokens.weight'",
        'Missing key(s) in state_dict: "a.weight"',
        "    tokenizer = AutoTokenizer.from_pretrained(name, token=args.hf_token)",
        "    next_token = torch.multinomial(probs, num_samples=1)",
        "Token indices sequence length is longer than the specified maximum",
        "OSError: pass a token having permission to this repo",
        "metric_key=eval_loss text_key: caption max_new_tokens=512 LABEL_KEY=labels2 sort_key=length",
        "key: model.layers.0.self_attn.q_proj.weight, keys=['conv1', 'bn1'], cache_key=5f3a9c0d7e1b2a48",
        "num_key_value_heads   : 8",
        "forward_pass=0.25s backward pass: 12ms first_pass=coarse passed=12 bypass=always PASS: test_resnet50",
        "tokenizer_name=meta-llama/Llama-3.1-8B-Instruct tokens_per_second=12345678 time_per_token=0.0123456",
        "PWD=/work/runs HF_TOKEN_PATH=/run/token --password-file /run/secrets/db --use_auth_token --fp16",
        "HF_TOKEN=$HF_TOKEN password=${DB_PASSWORD} api_key: ${oc.env:KEY}",
        "    key = self.k_proj(hidden_states).view(bsz, q_len, 2, 64)",
        "    client = OpenAI(api_key=api_key, password=os.environ['X'], secret=get_secret())",
        "    def login(token: str, password: Optional[str] = None):",
        "        self.distillation_token = nn.Parameter(torch.zeros(1, 1, 8))",
        "    name = whoami(token=token)['name']",
        "size mismatch for encoder.camera_token: torch.Size([1, 1, 768]), n_pass=3 target_token=photograph",
        "Unable to locate credentials: timed out. Invalid API key: expected 40 characters",
        "could not read HF_TOKEN: FileNotFoundError: raised in my_pass: RuntimeError: bad",
        "FATAL: password authentication failed for user",
        "undefined symbol: _ZN3c104cuda9SetDeviceEi2at4_ops5zeros4callEN3c108ArrayRefINS2_6SymIntEEE",
        "commit 8f14e45fceea167a5a36dedd4bea2543c9f0f895 in /tmp/x/Zq7Zq7Zq7Zq7Zq7Zq7Zq7Zq7Zq7Zq7Zq7/k.so",
        "Qwen2_5_VLForConditionalGeneration",
        "Qwen/Qwen2.5-VL-72B-Instruct-GPTQ-Int4, Wav2Vec2ForAudioFrameClassification",
        "http://localhost:8000/v1/models/a@b and docker://pytorch:2.1@sha256:0a1b",
        "tcp://10.0.0.1:29500 and https://example.org/a",
    ],
)
def test_what_is_no_secret_stays(text):
    assert lines_of(text)[0].text == text


@pytest.mark.parametrize(
    "password", ["hunter", "a&b/c+d", "p@ss:w0rd!", "x;y,z)w", "ab(cd", "123456", "2024/x", "$up3r#pw", "my_password"]
)
@pytest.mark.parametrize(
    "form",
    [
        "DB_PASS={} python t.py",
        "PGPASSWORD={}",
        "python t.py --db-password {} --fp16",
        "db.password   : {}",
        "smtp_pwd='{}'",
        "postgres://me:{}@db:5432/runs",
        "['t.py', '--db_pass', '{}']",
    ],
)
def test_a_password_is_masked_whole_whatever_it_is_made_of(form, password):
    assert Secrets().mask(form.format(password)) == form.format("***")


@pytest.mark.parametrize(
    "form",
    [
        "sshpass -p {} ssh a",
        "docker login -u me -p {} example.org",
        "echo {} | docker login --password-stdin",
        "--export=HF_HOME=/data/hf,AWS_SECRET_ACCESS_KEY={}",
        """bash -c 'python t.py --db-password '"'"'{}'"'"''""",
        r"bash -c 'python t.py --db-password '\''{}'\'''",
        "- name: DB_PASSWORD\n  value: {}\n- name: EPOCHS\n  value: 3",
        "wandb_api_key:\n  value: {}\ntext_key:\n  value: caption",
        "['t.py',\n '--hf_token',\n '{}',\n '--fp16']",
        "mysql -u me -p{} runs",
        "curl -s -u me:{} example.org",
        "get(url, auth=('me', '{}'))",
        "https://example.org/a?token={}&page=2",
        "a=1,password={},b=2",
        "  password: {} battery staple  # changed in May",
    ],
)
def test_a_password_is_masked_by_its_place(form):
    assert Secrets().mask(form.format("horse/and-cart")) == form.replace(" battery staple", "").format("***")


def test_generated_keys_are_masked_and_masking_twice_changes_nothing():
    chance = random.Random(0)
    for _ in range(500):
        letters = chance.choice([string.ascii_letters + string.digits, "0123456789abcdef"])
        key = "".join(chance.choices(letters, k=chance.randint(32, 64)))
        name = chance.choice(["key", "logger.key", "NEPTUNE_KEY", "--auth", "tokens.read", "db_pass"])
        form = chance.choice(["{}={}", "{}   : {} # end", "'{}': '{}',", "{} {}"])
        masked = Secrets().mask(form.format(name, key))
        assert masked == Secrets().mask(masked) == form.format(name, "***")


def test_a_secret_that_was_named_once_is_masked_where_it_stands_bare():
    failed = FAILED_RUN + "ValueError: login as me/tr0ub4dor refused by postgres\n"
    for log, command in [("DB_PASS=tr0ub4dor\n" + failed, None), (failed, "python t.py --db-password tr0ub4dor")]:
        report = firstfault.diagnose_text("password=postgres\n" + log, command=command).model_dump_json()
        assert ("me/*** refused by postgres" in report, "tr0ub4dor" in report) == (True, False)


def test_a_passphrase_is_masked_where_it_stands_bare_and_where_a_title_is_cut():
    for padding in range(150, 200, 7):
        log = f"ValueError: {'x ' * (padding // 2)}refused Tr0ub4dor&3-xyzzy\n"
        for password in ("Tr0ub4dor&3-xyzzy", "refused Tr0ub4dor&3-xyzzy"):
            report = firstfault.diagnose_text(log, command=f"TOKEN=abc123 python t.py --pwd '{password}'")
            assert not re.search("Tr0|abc123", report.model_dump_json())
            assert "…" in report.cause.title or "***" in report.cause.title


def test_a_secret_that_only_the_log_names_is_masked_in_the_command():
    report = firstfault.diagnose_text("db_password: tr0ub4dor\n" + FAILED_RUN, command="python t.py -p tr0ub4dor")
    assert report.cause.verify.endswith("python t.py -p <secret>")


def test_a_word_that_is_taken_for_a_secret_does_not_change_the_diagnosis():
    before = "my_pass: RuntimeError\napi_key: Traceback\npassword=torch.float16\n"
    assert report_of(before + FAILED_RUN).cause.traceback == report_of(FAILED_RUN).cause.traceback


@pytest.mark.timeout(60)  # a kill switch: a quadratic pattern would take many minutes
@pytest.mark.parametrize("run", ["key", "key=", "key='", "pass ", "://a:", "aB3", "login ", "curl ", "sk-", "token, "])
def test_a_secret_is_found_at_the_end_of_a_long_line(run):
    assert Secrets().mask(run * (200_000 // len(run)) + "'' DB_PASS=hunter").endswith("***")


def test_secret_in_a_traceback_reaches_no_report():
    report = report_of(FAILED_RUN.replace("model(batch)", f"model(batch, api_key='{SECRET}')"))
    assert "api_key='***'" in report.cause.location.code
    assert SECRET not in report.model_dump_json()

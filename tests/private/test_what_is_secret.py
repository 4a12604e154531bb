"""Which values are secret, and what is left of a text when they are hidden."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpython.base import secrets

TOKEN = "hf_" + "aB3" * 11


@pytest.mark.parametrize(
    "setting",
    "HF_TOKEN=12345 PGPASSWORD=1234 WANDB_API_KEY=a APIKEY=1 AWS_ACCESS_KEY_ID=AKIA1 API_KEYS=a,b "
    "ACCESS_TOKENS=abc DB=pg://a:b@c GITHUB_PAT=a DB_PASS=1234 MYSQL_PWD=a SSHPASS=a MY_KEY=word "
    "HF_TOKEN_READ=a SLACK_WEBHOOK_URL=a SENTRY_DSN=a PIP_INDEX_URL=https://t0ken@pypi.example/ "
    f"HOOK=https://hooks.slack.com/services/T1/B2/c3 ANY={TOKEN} OPTIONS=--hf_token=a "
    "--hf_token=a --hf-token=a --token=a --api-key=word --wandb_key=word --comet_key=9f3Ab2 "
    "--password=1 --db.password=a --apiKey=a --client_secret=a "
    "--webhook_url=a --github_pat=a".split(),
)
def test_these_are_secret(setting):
    assert secrets.is_secret(*setting.split("=", 1))


@pytest.mark.parametrize(
    "setting",
    "MAX_TOKENS=512 TRAIN_TOKENS=1e9 TOKENS=10B TOKENIZERS_PARALLELISM=false PAD_TOKEN=x PWD=/a "
    "OLDPWD=/a PATH=/a SSH_AUTH_SOCK=/a GIT_ASKPASS=/a XAUTHORITY=/a HF_TOKEN_PATH=/a HF_TOKEN= "
    "REMOTE=ssh://git@example.org/a --tokenizer=gpt2 --key_dim=64 --token_type=word --pass=2 "
    "--sort_key=val/top1 --checkpoint_key=teacher --eos_token=</s> --mask_token=103 --keys=a,b "
    "--stop_token=END --use_auth_token=True --token_file=t.txt --max_new_tokens=64 --patch=16x16 "
    "--hf_token=$HF_TOKEN --api_key={key} --secret_size=100 --name=task-A0123456789abcdefgh "
    "--data=hf_datasets/imagenet_1k_resized_to_256_pixels --bypass=B2 --author=Me".split(),
)
def test_these_are_not(setting):
    assert not secrets.is_secret(*setting.split("=", 1))


@pytest.mark.parametrize(
    "text",
    [
        "python a.py --hf_token % --lr 1",
        "a.py --lr 1 --api-key='%' && true",
        'command = ["a.py", "--hf_token", "%", "--lr", "1"]',
        "export DB_PASS=%; run",
        '{"private_key": "%", "id": "7"}',
        "wandb:\n  api_key: %\n  project: a",
        'API_KEY: str = "%"',
        "os.environ['HF_TOKEN'] = '%'",
        "401 for https://me:%@example.org/a",
        "GET https://example.org/a?page=2&access_token=%&b=1",
        "curl -H 'Auth-Header: Bearer %'",
    ],
)
def test_only_the_secret_goes(text):
    hidden = secrets.hide(text.replace("%", "s3cr3t-Value"))
    assert hidden == text.replace("%", "(hidden)") == secrets.hide(hidden)


def test_only_a_long_value_is_searched_for():
    known = secrets.values_in(
        {"HF_TOKEN": "1234", "DB": "pg://me:pass-word@db", "SEED": "87654321"}
    )
    assert secrets.hide("1234 pass-word 87654321", known) == "1234 (hidden) 87654321"


def test_an_expression_in_source_stays():
    source = "api_key = args.api_key\nload(token=settings.token)"
    assert secrets.hide(source, is_source=True) == source


@given(st.text(min_size=1).map("s3cr3t{}".format))
def test_a_flags_value_goes_whole_whatever_it_holds(value):
    words = ["--lr", "1", "--hf_token", value, f"--api-key={value}", f"+wandb.token={value}", "x"]
    assert secrets.hide_words(words) == tuple(word.replace(value, "(hidden)") for word in words)

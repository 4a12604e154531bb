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
    "IMAGE_REGISTRY_TOKEN=a1b2c3 MAIL_PASS=123456 --password=$ecretPw1 --pw=Hunter_22 "
    "--api_key_2=a --secret_key=a --comet_key=12345678-abcd-1234-abcd-123456789012 "
    "STORE=AccountName=a;AccountKey=a1b2c3 --url=https://example.org/a?v=1&sig=a1b2c3d4e5f6 "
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
    "--metric_key=top1_acc --monitor_key=val/acc@1 --key=mAP --obs_key=X_pca --pool_token=mean "
    "--instance_token=sks --file_pat=*.jpg --forward_pass=fp16 --low_pass=20Hz --use_auth_token=no "
    "METRIC_KEY=val_loss MAX_NEW_TOKENS=auto TOKEN_MIXER=pooling TRAIN_TOKENS=10000000000000 "
    "--run_key=resnet50v2 "
    "MAX_TOKEN=4096 NCCL_IB_PKEY=0x8001 GOOGLE_APPLICATION_CREDENTIALS=/a/b.json "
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
        '{"api_key":"%"}',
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


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: error in backward pass: CUDA out of memory",
        "Key 'lr' is not in struct full_key: model.lr_0",
        "Token is required (`token=True`), but no token found",
        "step 3  ms/token: 12.5ms  loss_per_token=2.3456789012345",
        'batch_key = "Batch"',
    ],
)
def test_ordinary_text_stays(text):
    assert secrets.hide(text) == text


def test_a_header_and_a_pair_of_words_are_hidden():
    words = ["-H", "Authorization: Basic s3cr3tValue", "WANDB.API_KEY", "s3cr3t", "SOLVER.LR", "1"]
    hidden = secrets.hide_words(words)
    assert "s3cr3t" not in str(hidden) and hidden[-2:] == ("SOLVER.LR", "1")


def test_a_models_token_names_no_key_file():
    names = ["vit_cls_token.yaml", "next_token", ".env.template", "hf_token.txt", "token.json"]
    assert list(filter(secrets.is_key_file, names)) == ["hf_token.txt", "token.json"]


def test_only_a_long_value_is_searched_for():
    known = secrets.values_in(
        {"HF_TOKEN": "1234", "DB": "pg://me:pass-word@db", "SEED": "87654321"}
    )
    assert secrets.hide("1234 pass-word 87654321", known) == "1234 (hidden) 87654321"


def test_an_expression_in_source_stays():
    source = "api_key = args.api_key\nload(token=settings.token)"
    source += '\nSHAPE_KEY = "shape"\ntoken_key = "RpcGroupManagementToken"'
    assert "word" not in secrets.hide('DB_PASS = "word"', is_source=True)
    assert secrets.hide(source, is_source=True) == source


@given(st.text(min_size=1).map("s3cr3t{}".format))
def test_a_flags_value_goes_whole_whatever_it_holds(value):
    words = ["--lr", "1", "--hf_token", value, f"--api-key={value}", f"+wandb.token={value}", "x"]
    assert secrets.hide_words(words) == tuple(word.replace(value, "(hidden)") for word in words)


def test_a_line_of_shell_loses_only_its_variables_value():
    line = "HF_TOKEN=s3cr3t-Value python a.py --lr 1"
    assert secrets.hide_words([line]) == ("HF_TOKEN=(hidden) python a.py --lr 1",)
    assert secrets.values_in({}, [line]) == {"s3cr3t-Value"}
    assert secrets.hide_words(["DB_PASS=two words"]) == ("DB_PASS=(hidden)",)

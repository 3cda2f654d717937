"""Credentials are masked in each of their usual forms, and what only looks like one stays readable.

Tokens are put together as the tests run, so that no secret scanner finds one in this file.
"""

import base64
import random
import shlex
import string
import time

import pytest

from linproof.records.credentials import MASK, credentials_in, masked, masked_command

SECRET = "Zq7" + "xW3vT9" + "kLm2Rp"


def drawn(length, alphabet=string.ascii_letters + string.digits, seed=0):
    return "".join(random.Random(seed).choices(alphabet, k=length))


def key_block(kind="OPENSSH "):
    body = [drawn(64, seed=seed) for seed in range(3)] + [drawn(9) + "=="]
    return [f"-----BEGIN {kind}PRIVATE" + " KEY-----", *body, f"-----END {kind}PRIVATE" + " KEY-----"]


# Each form, with `@@` where the credential stands, beside a harmless twin.
COMMANDS = [
    ("env HF_TOKEN=@@ ./app", "env TOKENIZERS_PARALLELISM=false ./app"),
    ("export WANDB_API_KEY=@@", "export NCCL_IB_PKEY=0x8001"),
    ("export AWS_SECRET_ACCESS_KEY='@@'", "export AWS_SHARED_CREDENTIALS_FILE=creds"),
    ('export NGC_API_KEY="@@"', 'export NGC_API_KEY="$KEY"'),
    ("PGPASSWORD=@@ psql", "PWD=/home/ann OLDPWD=/tmp psql"),
    ("MYSQL_PWD=@@ mysql", "PASSED=12 BYPASS=cache mysql"),
    ("SLURM_JWT=@@ sinfo", "SLURM_JWT=$(scontrol token) sinfo"),
    ("DB_PASS=@@ ./app", "SSH_ASKPASS=ksshaskpass ./app"),
    ("MY_KEY=@@ ./app", "SSH_KEY=~/.ssh/id_ed25519 CACHE_KEY=v12ab34cd56 ./app"),
    ("REGISTRY_AUTH=@@ ./app", "SSH_AUTH_SOCK=/tmp/ssh-Xa81bC2/agent.7 ./app"),
    ("MY_CREDENTIALS=@@ ./app", "GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/sa.json ./app"),
    ("HF_TOKEN_READ=@@ ./app", "HF_TOKEN_PATH=token HF_HUB_DISABLE_IMPLICIT_TOKEN=1 ./app"),
    ("TOKEN_PROD=@@ ./app", "TOKEN_DISPATCHER=alltoall ./app"),
    ("export HF_TOKEN=${HF_TOKEN:-@@}", "export HF_TOKEN=${HF_TOKEN:-}"),
    ("setenv HF_TOKEN @@", "setenv OMP_NUM_THREADS 8"),
    ("mpiexec -genv HF_TOKEN @@ ./app", "mpiexec -genv I_MPI_DEBUG 5 ./app"),
    ("aws configure set aws_secret_access_key @@", "aws configure set region us-east-1"),
    ("srun --export=A=1,TOKEN=@@,B=2 ./app", "srun --export=ALL,HF_TOKEN,B=2 ./app"),
    ("srun --export=TOKEN=@@,ALL ./app", "srun -p gpu ./app"),
    ("docker run -e HF_TOKEN=@@ image", "docker run -e HF_TOKEN -p 8080:80 -u 1000:1000 image"),
    ("docker run --env=HF_TOKEN=@@ image", "docker run --env-file=.env image"),
    ("mpirun -x HF_TOKEN=@@ ./app", "mpirun -x HF_TOKEN -np 8 ./app"),
    ("./app --password=@@ -n 3", "./app --max-tokens=512 -n 3"),
    ("./app --password @@ -n 3", "./app --max-tokens 512 --password --verbose"),
    ("./app --hf_token @@", "./app --tokenizer gpt2 --eos-token END --pad_token_id 50256"),
    ("./app --api-key '@@'", "./app --token-file /run/token --key server.pem"),
    ("./app --key @@", "sort --key 2"),
    ("./app -token @@", "psql --no-password mydb"),
    ("java -Ddb.password=@@ App", "java -Ddb.user=ann App"),
    ("git clone https://ann:@@@example.org/x.git", "git clone ssh://git@example.org:22/x.git"),
    ("git clone https://@@@example.org/x.git", "git clone https://ann@example.org/x.git"),
    ("enroot import docker://ann:@@@nvcr.io/a/b", "enroot import docker://ubuntu:22.04@sha256:" + "0a1b" * 16),
    ("https_proxy=ann:@@@proxy:3128 ./app", "https_proxy=http://proxy:3128/a@b ./app"),
    ("wget 'https://example.org/a?sv=1&sig=@@&se=2'", "wget 'https://example.org/a?sv=1&design=2'"),
    ("wget 'https://example.org/a?token=@@&b=1'", "wget 'https://example.org/a?max_tokens=9&b=1'"),
    ("wget 'https://example.org/a?X-Amz-Signature=@@'", "wget 'https://example.org/a?X-Amz-Expires=3600'"),
    ("curl -H 'Authorization: Bearer @@' example.org", 'curl -H "Authorization: Bearer $TOKEN" example.org'),
    ("curl -H 'Authorization: Basic @@' example.org", "curl -H 'Accept: text/plain' example.org"),
    ("curl -H 'Authorization: @@' example.org", 'curl -H "Authorization: ${AUTH}" example.org'),
    ("curl -H 'X-Api-Key: @@' example.org", "curl -H 'X-Request-Id: 8f3a9c1d2e4b' example.org"),
    ("curl -H 'PRIVATE-TOKEN:@@' example.org", "curl -H 'Host:example.org' example.org"),
    ("curl -s -u ann:@@ example.org", "curl -s -u ann example.org"),
    ("curl example.org --user 'ann:@@'", "python -u train.py a:b"),
    ("docker login -u ann -p @@ nvcr.io", "docker login -u ann --password-stdin nvcr.io"),
    ("sshpass -p @@ ssh -p 22 node", "sshpass -f file ssh -p 22 node"),
    ("mysql -u ann -p@@ db", "mysql -u ann -p db"),
    ("ipmitool -H bmc -U admin -P @@ sdr", "mkdir -p results"),
    ("wandb login @@", "wandb login --relogin"),
    ("wandb login --relogin @@", "wandb login $WANDB_API_KEY"),
    ("curl https://hooks.slack.com/services/@@", "curl https://slack.com/help"),
    ("sh -c 'HF_TOKEN=@@ ./app --size 3'", "sh -c 'HF_HOME=/data ./app --size 3'"),
    ("bash -lc 'cd x; ./app --password @@; echo done'", "bash -lc 'cd x; ./app --password \"$p\"; echo done'"),
    ("""sh -c 'export TOKEN="@@" && ./app'""", """sh -c 'export TOKEN="$(cat ~/.token)" && ./app'"""),
    ("ssh node 'TOKEN=@@ ./app'", "ssh -o PasswordAuthentication=no node ./app"),
]
TEXTS = [
    ("echo @@ | docker login -u ann --password-stdin", "echo $KEY | docker login -u ann --password-stdin"),
    ("printf '%s' \"@@\" | podman login --password-stdin", "echo started | tee log"),
    ("docker login --password-stdin <<< '@@'", 'docker login --password-stdin <<< "$KEY"'),
    ("./app --password \\\n  @@ \\\n  --size 3", "./app --password \\\n  --size 3"),
    ("TOKEN=@@;./app -n 3", "TOKEN= ./app -n 3"),
    ("export TOKEN=\u201c@@\u201d \u2013password @@", "export NAME=\u201cann\u201d \u2013np 8"),
    ('{"api_key": "@@", "n": 1}', '{"key": "loss", "eos_token": "</s>", "token": null}'),
    ('{"auths":{"nvcr.io":{"auth":"@@"}}}', '{"auth":"none","author":"Ann2Bee3Cee"}'),
    ('"{\\"password\\": \\"@@\\"}"', '"{\\"user\\": \\"ann\\"}"'),
    ("{'hf_token': '@@', 'lr': 0.1}", "{'hf_token': None, 'max_new_tokens': 64}"),
    ("Namespace(token='@@', seed=1)", "login(token=os.environ['HF_TOKEN'])"),
    ("os.environ['HF_TOKEN'] = '@@'", "KeyError: 'HF_TOKEN'"),
    ('setenv("HF_TOKEN", "@@")', 'setenv("HF_HOME", "cache")'),
    ("Command '['./app', '--token', '@@']' failed", "usage: app [--token TOKEN] [--password PASSWORD]"),
    ("Command '['docker', 'login', '-p', '@@']' failed", "Command '['mkdir', '-p', 'out']' failed"),
    ("  password: @@", "ann@node: Permission denied (publickey,password)."),
    ("INFO wandb api_key: @@ is set", "error: Invalid token: permission denied"),
    ("accessToken: @@", "time per token: 12.5 ms"),
    ("aws_secret_access_key = @@", 'read -p "Enter the password: " answer; echo "done"'),
    ("Server=db;Pwd=@@;Database=x", "||Ax-b||_oo/(eps*(||A||_oo*||x||_oo+||b||_oo)*N)= 0.0031 ...... PASSED"),
    ("machine example.org login ann password @@", "sudo: a password is required"),
    ("<password>@@</password>", "export HF_TOKEN=<your token>"),
    ("sent Bearer @@ to the server", "Bearer authentication failed"),
    ("# HF_TOKEN=@@", "GPU-5f2c1a9e-77b0-4c3d-9e1f-0a1b2c3d4e5f, rkey=0x1f2e3d, PASS: test_3a4b"),
]
TOKENS = [
    ("hf_" + drawn(34, string.ascii_letters), "hf_hub_download"),
    ("ghp_" + drawn(36), "ghp_short"),
    ("github_pat_" + drawn(22) + "_" + drawn(59), "github_path"),
    ("glpat-" + drawn(20), "glpat-"),
    ("sk-" + "proj-" + drawn(48), "sk-gpu-node-0001-rack-17-row-3"),
    ("sk-" + drawn(32, "0123456789abcdef"), "task-" + drawn(32, "0123456789abcdef")),
    ("nvapi-" + drawn(64), "nvapi-dev"),
    ("wandb_v1_" + drawn(27) + "_" + drawn(49), "wandb_v1_runs"),
    ("AKIA" + drawn(16, string.ascii_uppercase), "ASIA-EAST1"),
    ("xoxb-" + "1234567890-" + drawn(24), "xoxo"),
    ("AIza" + drawn(35), "sha256:" + drawn(64, "0123456789abcdef")),
    (".".join(("eyJ" + drawn(17), "eyJ" + drawn(40), drawn(43))), "eyJ.txt"),
]


@pytest.mark.parametrize(("form", "twin"), COMMANDS + TEXTS)
def test_a_credential_in_a_text_is_masked_and_its_twin_is_not(form, twin):
    secret = SECRET + "a1B2"
    assert masked(form.replace("@@", secret)) == form.replace("@@", MASK)
    assert masked(twin) == twin


@pytest.mark.parametrize(("form", "twin"), COMMANDS)
def test_a_credential_in_a_command_is_masked_and_its_twin_is_not(form, twin):
    secret = SECRET + "a1B2"
    words = shlex.split(form.replace("@@", secret))
    assert masked_command(words) == tuple(shlex.split(form.replace("@@", MASK)))
    assert credentials_in(words) == (secret,)
    assert secret not in masked(shlex.join(words))
    assert masked_command(shlex.split(twin)) == tuple(shlex.split(twin))
    assert credentials_in(shlex.split(twin)) == ()


@pytest.mark.parametrize(("token", "twin"), TOKENS, ids=[twin for _, twin in TOKENS])
def test_a_bare_token_is_known_by_its_prefix(token, twin):
    assert masked(f"401 for '{token}', retrying") == f"401 for '{MASK}', retrying"
    assert masked_command(["./app", token]) == ("./app", MASK)
    assert masked(f"401 for '{twin}', retrying") == f"401 for '{twin}', retrying"


@pytest.mark.parametrize(
    "value", ["abc", "1234", "two words", "it's", 'a"b', "a,b", "a;b|c&d", "$ecret", "p@ss/w:rd", "-x9!", "a\nb", "(x"]
)
def test_a_password_is_masked_whole_whatever_it_holds(value):
    for words in (["env", f"PASSWORD={value}", "./app"], ["./app", "--password", value], ["a", f"--password={value}"]):
        expected = tuple(word.replace(value, MASK) for word in words)
        assert masked_command(words) == expected
        assert credentials_in(words) == (value,)
        assert tuple(shlex.split(masked(shlex.join(words)))) == expected


def test_cookies_and_encoded_passwords_are_masked():
    assert masked(f"curl -H 'Cookie: a=1; session={SECRET}' example.org") == f"curl -H 'Cookie: {MASK}' example.org"
    assert masked("sent Basic " + base64.b64encode(b"ann:" + SECRET.encode()).decode()) == f"sent Basic {MASK}"
    assert masked("Basic Linear Algebra, Basic configuration") == "Basic Linear Algebra, Basic configuration"


@pytest.mark.parametrize("kind", ["", "RSA ", "OPENSSH ", "ENCRYPTED "])
def test_a_private_key_is_masked_even_in_part_and_a_certificate_is_not(kind):
    lines = key_block(kind)
    assert masked("\n".join(lines)) == f"{lines[0]}\n{MASK}\n{lines[-1]}"
    assert masked("\\n".join(lines)) == f"{lines[0]}{MASK}{lines[-1]}"
    assert masked("\n".join(lines[:3])) == f"{lines[0]}\n{MASK}"
    assert masked("\n".join(lines[2:])) == f"{MASK}\n{lines[-1]}"
    certificate = "\n".join(lines).replace(f"{kind}PRIVATE KEY", "CERTIFICATE")
    assert masked(certificate) == certificate


def test_known_values_are_masked_anywhere_unless_they_are_short():
    known = [SECRET, "gpu", "92160", "", f"first-{SECRET[::-1]}\nsecond-line"]
    assert masked(f"x{SECRET}y gpu 92160 second-line", known) == f"x{MASK}y gpu 92160 {MASK}"


PIECES = [
    *("TOKEN", "password", "--password", "--key", "curl", "-u", "sshpass", "-p", "echo", "--password-stdin", "-c"),
    *("Bearer", "Authorization", "Cookie", "setenv", "wandb login", "://", "hf_", "eyJ", "sk-", SECRET, MASK, "a"),
    *"==::  \n\"\"''\\$,;&|@?(){}[]<>`-/.\u201c",
    *("${", "$(", "\\\n", key_block()[0], key_block()[-1]),
]


@pytest.mark.parametrize("seed", range(4))
def test_masking_twice_is_masking_once(seed):
    chance = random.Random(seed)
    for _ in range(400):
        words = ["".join(chance.choices(PIECES, k=chance.randrange(6))) for _ in range(chance.randrange(6))]
        once = masked(" ".join(words), [SECRET])
        assert masked(once, [SECRET]) == once
        assert SECRET not in once
        command = masked_command(words)
        assert len(command) == len(words)
        assert masked_command(command) == command
        assert (command == tuple(words)) == (credentials_in(words) == ())


@pytest.mark.parametrize("seed", range(4))
def test_no_mix_of_commands_lets_a_credential_through(seed):
    chance = random.Random(seed)
    for turn in range(100):
        secret = "a1B2c3" + drawn(chance.randrange(10, 60), seed=turn)
        lines = [chance.choice(pair).replace("@@", secret) for pair in chance.sample(COMMANDS, 4)]
        script = chance.choice(["\n", "; ", " && "]).join(lines)
        assert secret not in masked(script), script
        assert secret not in " ".join(masked_command(["sh", "-c", script])), script


@pytest.mark.parametrize(
    "piece",
    [
        *("a", " ", "\\", "'", "token=", "key=1,", "token=$(", "token=\u201c", 'token="\n', "token: a ", "--token "),
        *("curl ", "echo | ", "kinit ", "://a:", "eyJ-", "sk-", "?key=1&", "${token:-", "A\n", key_block()[0]),
    ],
)
def test_the_time_is_linear_in_the_length_of_a_line(piece):
    def seconds(length):
        line = f"@ --password-stdin PRIVATE KEY {piece * (length // len(piece))}"
        started = time.process_time()
        masked(line)
        masked_command([line])
        return time.process_time() - started

    seconds(100)
    # Sixteen times the length would take 256 times as long if the time were quadratic.
    assert seconds(64_000) < 60 * max(seconds(4_000), 0.002)

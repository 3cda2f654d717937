"""Whether a value is a credential, judged by the name of its variable, option or field and by how it looks."""

import re
from enum import Enum, auto
from functools import lru_cache

# A longer value is masked without a closer look, which keeps the time linear.
LONGEST_HARMLESS = 300
LONGEST_NAME = 100


class Holds(Enum):
    """What a name says of its value."""

    # `HF_TOKEN`, `--password`: any value is a credential.
    CREDENTIAL = auto()
    # `--key`, `auth`: a small number or a plain word is not one.
    PROBABLY = auto()
    # `TOKEN_PROD`, but also `token_dispatcher`: only a value that looks random is one.
    POSSIBLY = auto()


_STEM = r"token|secret|pass|pw|key|cred|auth|jwt|cookie|bearer|pat|webhook"
_SURE_ENDING = (
    r"(?:token|secrets?|passw(?:or)?ds?|passphrase|passcode|credentials?|jwt|authorization|cookie|bearer"
    r"|(?:api|access|secret|private|license|account|app|auth|master|encryption|signing|client|wandb|ngc)_?keys?"
    r"|(?:ssh|db|user|admin|root|store|key)_?pass|access_key_id|secret_key_base|webhook(?:_url)?"
    r"|(?:^|_)(?:creds|pwd|pw|passin|passout))$"
)
_WEAK_ENDINGS = {"key", "pass", "auth", "pat"}
_ANYWHERE = {"token", "tokens", "secret", "key", "keys", "apikey", "auth", "pass", "jwt", "credential", "credentials"}
# After `token` or `password`, these say that the value only describes the credential.
_DESCRIBING = (
    r"files?|filename|path|dir|stdin|fd|env|var|name|type|ids?|len|length|size|count|limit|ur[il]|endpoint|sock|mode"
    r"|method|helper|command|cmd|prompts?|policy|authentication|timeout|ttl|expiry|format|hash|fingerprint|user|host"
)
# Before `token`, `key` or `pass`, these give it another of its meanings.
_OTHER_MEANING = (
    r"(?:^|_)(?:(?:[be]os|eo[dt]|pad|unk|sep|cls|mask|stop|start|end|special|image|per|max|min|next|first|last)_token"
    r"|(?:pub|public|host|sort|cache|primary|foreign|partition|json|input|output|text|label|metric|p|q)_key"
    r"|(?:forward|backward|first|second|single|multi|per)_pass)$"
)
_SWITCH = r"(?i)true|false|yes|no|on|off|none|null|nil|unset|\(null\)|required|optional|enabled|disabled|[01]"
# As in a parser's "unclosed token: line 4".
_POSITION = "line"
_PLACEHOLDER = r"\*+|\.\.\.|<[\w /|-]*>|\[[A-Z]+\]|\{\{?[\w. ]*\}\}?|%s|[|>][-+]?|[\[{(]+[\]})]*"
_CODE = r"os\.(?:environ|getenv)\b.*|(?:args|self|cfg|config|opts)\.[a-z_.]+"
_EXPANSION = r"\$\{[\w\[\]@]+(?::?[?+].*|:?-)?\}|\$\{\{.*\}\}|(?:\$\(|`)(?!echo |printf ).*"
_PATH = r"(?:~|\.\.?|\$\w+|\$\{\w+\}|/[a-z][a-z0-9_.-]*)/[\w./${}@-]*|[\w./-]+\.(?:pem|key|json|txt|crt|pub|ya?ml)"


@lru_cache(maxsize=1024)
def holds(name: str) -> Holds | None:
    """None for a name that does not speak of a credential."""
    if not re.search(_STEM, name.lower()) or name in ("PWD", "OLDPWD"):
        return None
    parts = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    joined = "_".join(parts)
    if re.search(_OTHER_MEANING, joined):
        return None
    # For Apptainer this is the working folder.
    if name == "--pwd":
        return Holds.PROBABLY
    if re.search(_SURE_ENDING, joined):
        return Holds.CREDENTIAL
    if parts[-1] in _WEAK_ENDINGS:
        is_sure = (name.isupper() and len(parts) > 1) or (parts[-1] == "pass" and name.startswith("-"))
        return Holds.CREDENTIAL if is_sure else Holds.PROBABLY
    if re.fullmatch(_DESCRIBING, parts[-1]):
        return None
    if {"password", "passwd"} & set(parts) or (name.isupper() and {"token", "secret"} & set(parts[1:])):
        return Holds.PROBABLY
    return Holds.POSSIBLY if _ANYWHERE & set(parts) else None


def is_credential(value: str, kind: Holds, *, expanded: bool) -> bool:
    """`expanded`: a shell would expand `$name` here. Elsewhere `$ecret` is a password, and only `$NAME` a variable."""
    if len(value) > LONGEST_HARMLESS:
        return True
    variable = r"\$(?:[A-Za-z_]\w*|[0-9@*])" if expanded else r"\$[A-Z_][A-Z0-9_]*"
    harmless = (_SWITCH, _POSITION, _PLACEHOLDER, _CODE, _EXPANSION, variable)
    if not value.strip() or any(re.fullmatch(pattern, value) for pattern in harmless):
        return False
    # One AWS secret key in 64 begins with a slash.
    if re.fullmatch(_PATH, value) and not (re.fullmatch(r"[A-Za-z0-9/]{40}", value) and looks_random(value)):
        return False
    if kind is Holds.PROBABLY:
        return not re.fullmatch(r"[0-9.,]{1,5}|(?:/|[A-Z]{2,8}_)?[a-z]{1,12}(?:[_./-][a-z]{1,12})*", value)
    return kind is Holds.CREDENTIAL or looks_random(value)


def looks_random(value: str) -> bool:
    """Generated keys change between letters and digits, or between the cases, more often than names do."""
    changes = re.findall(r"[A-Za-z](?=[0-9])|[0-9](?=[A-Za-z])|[a-z](?=[A-Z])", value)
    return len(value) >= 12 and len(changes) >= 4 and " " not in value

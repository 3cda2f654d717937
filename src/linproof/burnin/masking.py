"""Keeping the credentials of the site's command out of a campaign's folder and its reports."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from linproof.burnin.log import Log
from linproof.burnin.records import Campaign
from linproof.core.credentials.masking import credentials_in, masked, masked_command
from linproof.health.state import shared_state_folder


def _key_file(encrypted: str) -> Path:
    return shared_state_folder() / "command-keys" / hashlib.sha256(encrypted.encode()).hexdigest()[:32]


def _xor(data: bytes, key: bytes) -> bytes:
    return bytes(one ^ other for one, other in zip(data, key, strict=True))


def with_command(campaign: Campaign, command: Sequence[str]) -> Campaign:
    """Return the campaign with this command masked, and encrypted for a resume if it has credentials.

    The key is a one-time pad in a file that only the user can read, so neither that file nor the campaign's folder
    gives the credentials away. If the key cannot be saved, a resume needs the command again.
    """
    shown, encrypted = masked_command(command), ""
    if shown != tuple(command):
        if campaign.encrypted_command and unmasked_command(campaign) == tuple(command):
            return campaign
        plain = json.dumps(command).encode()
        encrypted = _xor(plain, key := os.urandom(len(plain))).hex()
        try:
            _key_file(encrypted).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(os.open(_key_file(encrypted), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(key)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            encrypted = "no key"
    return replace(campaign, command=shown, encrypted_command=encrypted)


def unmasked_command(campaign: Campaign) -> tuple[str, ...] | None:
    """Return the command with its credentials, or None if the key to them is not on this machine."""
    if not campaign.encrypted_command:
        return campaign.command
    try:
        key = _key_file(campaign.encrypted_command).read_bytes()
        command = tuple(json.loads(_xor(bytes.fromhex(campaign.encrypted_command), key)))
    except (OSError, ValueError):
        return None
    return command if masked_command(command) == campaign.command else None


def mask_log(log: Log) -> None:
    """Mask what release 0.1.0 stored in the clear: the command, and what it printed as it failed."""
    known = credentials_in(log.campaign.command)
    log.campaign = replace(log.campaign, command=masked_command(log.campaign.command))
    log.runs.rewrite_errors(lambda error: masked(error, known))
    for index, incident in enumerate(log.incidents):
        finding = replace(incident.finding, evidence=masked(incident.finding.evidence, known))
        log.incidents[index] = replace(incident, finding=finding)

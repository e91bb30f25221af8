"""What a pod needs besides its image: the code, the agent, its plan and the secrets, all in one projected volume."""

from __future__ import annotations

import asyncio
import base64
import dataclasses
import json
from collections.abc import Mapping, Sequence

from airflow_zernel.agent.plan import Plan
from airflow_zernel.backends.kubernetes.api.client import ApiClient
from airflow_zernel.backends.kubernetes.api.resources import CONFIG_MAPS, SECRETS, Object
from airflow_zernel.backends.kubernetes.common import names
from airflow_zernel.core.errors import BadSpec, Refused
from airflow_zernel.core.record import Record
from airflow_zernel.core.shipping.bundle import Bundle
from airflow_zernel.core.shipping.zipapp import agent_zipapp

CODE_LIMIT = 20 * 2**20
CHUNK = 1_000_000  # A ConfigMap holds 1 MiB.
MAX_CONCURRENT_UPLOADS = 4

INPUT = "/zernel/input"
SCRATCH = "/zernel/node"
AGENT, PLAN, SECRETS_FILE = "agent.pyz", "plan.json", "secrets.json"
KIND = f"{names.PREFIX}kind"


def chunk_name(record: Record, number: int) -> str:
    return f"{record.slot}-{record.first_generation}-code-{(record.code or '')[:8]}-{number:02}"


def input_volume(record: Record, chunks: Sequence[str]) -> Object:
    sources = [{"configMap": {"name": name}} for name in (record.name, *chunks)]
    return {"name": names.INPUT_VOLUME, "projected": {"sources": [*sources, {"secret": {"name": record.name}}]}}


def plan_object(record: Record, plan: Plan, kind: str) -> Object:
    """Return the plan's ConfigMap. It is created first and deleted last, so it shows that more may be left."""
    metadata = names.side_metadata(record, record.name, names.generation_metadata(record))
    metadata["labels"].update({names.PART: "plan", KIND: kind})
    text = json.dumps(dataclasses.asdict(plan), ensure_ascii=False)
    files = {AGENT: _encode(agent_zipapp().content), PLAN: _encode(text.encode())}
    return CONFIG_MAPS.new(metadata, immutable=True, binaryData=files)


def secret_object(record: Record, secrets: Mapping[str, str], token: str) -> Object:
    content = json.dumps({"token": token, "env": dict(secrets)}).encode()
    if len(content) > CHUNK:
        raise BadSpec("secrets: together they exceed a Kubernetes Secret's 1 MiB. Mount large ones with volumes=.")
    metadata = names.side_metadata(record, record.name, names.generation_metadata(record))
    return SECRETS.new(metadata, immutable=True, data={SECRETS_FILE: _encode(content)})


async def upload(client: ApiClient, namespace: str, record: Record, bundle: Bundle, owner: Object) -> None:
    content = await asyncio.to_thread(bundle.path.read_bytes)
    limit = asyncio.Semaphore(MAX_CONCURRENT_UPLOADS)

    async def put(number: int) -> None:
        name = chunk_name(record, number)
        metadata = {**names.side_metadata(record, name, names.job_metadata(record)), "ownerReferences": [owner]}
        metadata["labels"].update({names.PART: "code", names.GENERATION: str(record.first_generation)})
        async with limit:
            data = {name: _encode(content[number * CHUNK : (number + 1) * CHUNK])}
            await client.ensure(CONFIG_MAPS, namespace, CONFIG_MAPS.new(metadata, immutable=True, binaryData=data))

    for outcome in await asyncio.gather(*map(put, range(-(-len(content) // CHUNK))), return_exceptions=True):
        if outcome:
            raise outcome


async def parts(client: ApiClient, namespace: str, record: Record, *which: str) -> list[Object]:
    """Return the metadata of the job's ConfigMaps."""
    selector = f"{names.JOB}={record.slot},{names.PART} in ({','.join(which)})"
    return [each["metadata"] for each in await client.list(CONFIG_MAPS, namespace, selector, only_metadata=True)]


async def staged_chunks(client: ApiClient, namespace: str, record: Record) -> list[str]:
    if not record.code:
        return []
    found = {each["name"] for each in await parts(client, namespace, record, "code")}
    chunks = [name for name in (chunk_name(record, n) for n in range(CODE_LIMIT // CHUNK + 1)) if name in found]
    if not chunks or chunks[-1] != chunk_name(record, len(chunks) - 1):
        raise Refused(f"The ConfigMaps with the code of {record.slot} were deleted. Clear the task to upload it again.")
    return chunks


def _encode(content: bytes) -> str:
    return base64.b64encode(content).decode()

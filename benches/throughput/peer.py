"""What a careful user would write with pika and pymongo. Usage: peer.py AMQP_URL MONGO_URL

It waits for a line on standard input, and then prints the size of each batch that it has acked.
"""

import json
import sys
import warnings
from datetime import UTC, datetime
from typing import Any

import pika  # type: ignore[import-untyped, import-not-found, unused-ignore]
import pymongo  # type: ignore[import-not-found, unused-ignore]

PREFETCH = 2000
BATCH_SIZE = 500
DUPLICATE_KEY = 11000


def newest(field: str, value: object, stamp: datetime) -> dict[str, Any]:
    stored = f"${field}_observed_at"
    return {
        field: {"$cond": [{"$gt": [stamp, stored]}, {"$literal": value}, f"${field}"]},
        f"{field}_observed_at": {"$max": [stamp, stored]},
    }


def union(field: str, values: list[str]) -> dict[str, Any]:
    return {field: {"$setUnion": [{"$ifNull": [f"${field}", []]}, {"$literal": values}]}}


def details(record: dict[str, Any], stamp: datetime) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field, value in record.items():
        if field in ("phones", "tags"):
            fields.update(union(field, value))
        elif field == "address":
            fields.update(newest(field, value, stamp))
        elif field == "contact":
            fields.update(newest("contact.email", value["email"], stamp))
        elif field == "credit_code":
            fields[field] = {"$ifNull": ["$credit_code", {"$literal": value}]}
        elif field == "first_seen":
            fields[field] = {"$min": ["$first_seen", datetime.fromisoformat(value).replace(tzinfo=UTC)]}
        elif field == "staff":
            fields[field] = {"$max": ["$staff", value]}
    return fields


def update(record: dict[str, Any]) -> dict[str, Any] | list[dict[str, Any]]:
    abbs, source = record.get("abbs"), record.get("source", [])
    if "observed_at" not in record:
        add_sources = {"$addToSet": {"source": {"$each": source}}}
        return add_sources if abbs is None else {"$set": {"abbs": abbs}, **add_sources}
    stamp = datetime.fromisoformat(record["observed_at"])
    fields = {} if abbs is None else newest("abbs", abbs, stamp)
    return [{"$set": {**fields, **union("source", source), **details(record, stamp)}}]


def store(companies: Any, bodies: list[bytes]) -> None:
    records = [record for record in map(json.loads, bodies) if record.get("name", "").strip()]
    writes = [pymongo.UpdateOne({"name": r["name"].strip()}, update(r), upsert=True) for r in records]
    while writes:
        try:
            companies.bulk_write(writes, ordered=False)
            return
        except pymongo.errors.BulkWriteError as error:
            # The other process inserted the name first, so the same write now updates it.
            errors = error.details["writeErrors"]
            if not errors or any(item["code"] != DUPLICATE_KEY for item in errors):
                raise
            writes = [writes[item["index"]] for item in errors]


def main(amqp_url: str, mongo_url: str) -> None:
    # pika deprecates BlockingConnection, but it is what most consumers use, and needs no thread.
    warnings.simplefilter("ignore", DeprecationWarning)
    sys.stdin.readline()
    client: Any = pymongo.MongoClient(mongo_url, w="majority", journal=True)
    connection = pika.BlockingConnection(pika.URLParameters(amqp_url))
    channel = connection.channel()
    channel.basic_qos(prefetch_count=PREFETCH)
    held: list[tuple[int, bytes]] = []
    channel.basic_consume("companies", lambda _c, m, _p, body: held.append((m.delivery_tag, body)))
    while True:
        before = len(held)
        connection.process_data_events(time_limit=0 if before >= BATCH_SIZE else 0.01)
        if len(held) >= BATCH_SIZE or 0 < len(held) == before:
            batch, held[:] = held[:BATCH_SIZE], held[BATCH_SIZE:]
            store(client.companies.companies, [body for _, body in batch])
            channel.basic_ack(batch[-1][0], multiple=True)
            print(len(batch), flush=True)


if __name__ == "__main__":
    print(0, flush=True)
    main(*sys.argv[1:])

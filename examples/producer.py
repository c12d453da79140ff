"""Publishes one company and waits for the broker's confirm. Usage: producer.py AMQP_URL"""

import json
import sys
from datetime import UTC, datetime

import pika  # type: ignore[import-untyped, import-not-found, unused-ignore]


def publish(url: str, record: dict[str, object]) -> None:
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.queue_declare("companies", durable=True)
        channel.confirm_delivery()
        persistent = pika.BasicProperties(delivery_mode=2)
        # Raises unless the queue has taken the message.
        channel.basic_publish("", "companies", json.dumps(record), persistent, mandatory=True)


if __name__ == "__main__":
    now = datetime.now(UTC).isoformat()
    company = {"name": "示例物流有限公司", "abbs": ["示例物流"], "source": ["crawler.example"]}
    publish(sys.argv[1], {**company, "observed_at": now})

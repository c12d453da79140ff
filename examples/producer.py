"""Publishes one record and waits for the broker's confirm. Needs pika 1.5 or later.

Usage: producer.py AMQP_URL QUEUE JSON
"""

import sys
from queue import SimpleQueue
from typing import Any

import pika  # type: ignore[import-untyped, import-not-found, unused-ignore]


def publish(url: str, queue: str, body: str) -> None:
    answers: SimpleQueue[Any] = SimpleQueue()
    with pika.Connection(pika.URLParameters(url)) as connection:
        try:
            # An existing queue is used as it is: declaring it with other arguments would fail.
            connection.channel().queue_declare(queue, passive=True)
        except pika.exceptions.ChannelClosedByBroker:
            connection.channel().queue_declare(queue, durable=True)
        channel = connection.channel()
        # A message that reaches no queue is returned first, and then confirmed all the same.
        channel.add_on_return_callback(lambda _channel, method, *_: answers.put(method))
        channel.confirm_delivery(lambda frame: answers.put(frame.method))
        persistent = pika.BasicProperties(content_type="application/json", delivery_mode=2)
        channel.basic_publish("", queue, body, persistent, mandatory=True)
        if not isinstance(answers.get(timeout=30), pika.spec.Basic.Ack):
            sys.exit("RabbitMQ did not take the message")


if __name__ == "__main__":
    publish(*sys.argv[1:])

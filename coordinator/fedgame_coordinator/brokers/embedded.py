"""The amqtt broker, for a fleet on loopback. Run as `python -m fedgame_coordinator.brokers.embedded HOST PORT`."""

import asyncio
import logging
import sys

from amqtt.broker import Broker


async def run_broker(host: str, port: int) -> None:
    listeners = {"default": {"type": "tcp", "bind": f"{host}:{port}"}}
    plugins = {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}}
    await Broker({"listeners": listeners, "plugins": plugins}).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # amqtt logs an error for each client that disconnects
    asyncio.run(run_broker(sys.argv[1], int(sys.argv[2])))

"""An asyncio service forgets a request when it is answered, but not when it is refused.

After: https://github.com/triton-inference-server/server/issues/1708
Verdict: leak
Names: in_flight
"""

import asyncio
import contextlib
import itertools

import torch
from torch import nn


class Service:
    def __init__(self):
        self.net = nn.Sequential(nn.Conv2d(3, 32, 5, 2), nn.ReLU(), nn.Conv2d(32, 16, 3), nn.AdaptiveAvgPool2d(1))
        self.tickets = itertools.count()
        self.inbox = asyncio.Queue()
        self.in_flight = {}

    async def ask(self, image, budget_ms):
        ticket, answer = next(self.tickets), asyncio.get_running_loop().create_future()
        self.in_flight[ticket] = (image, budget_ms, answer)
        await self.inbox.put(ticket)
        label = await answer
        del self.in_flight[ticket]
        return label

    async def serve(self):
        while True:
            image, budget_ms, answer = self.in_flight[await self.inbox.get()]
            if budget_ms < 10:
                answer.set_exception(TimeoutError("cannot be done in time"))
                continue
            with torch.inference_mode():
                answer.set_result(int(self.net(image).argmax()))


async def client(service):
    for n in range(300):
        image = torch.rand(1, 3, 288, 288)  # made here
        with contextlib.suppress(TimeoutError):
            await service.ask(image, budget_ms=5 if n % 3 == 0 else 200)


async def main():
    service = Service()
    server = asyncio.create_task(service.serve())
    await asyncio.gather(*(client(service) for _ in range(4)))
    server.cancel()


asyncio.run(main())

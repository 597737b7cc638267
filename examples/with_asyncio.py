"""Run jobs from asyncio, and show their output as it comes.

Usage: flux start python with_asyncio.py
In a notebook, write `await main()` in place of the last line.
"""

import asyncio

import flux.aio
from flux.job import JobspecV1


async def square(handle, number):
    jobid = await handle.submit(JobspecV1.from_command(["expr", str(number), "*", str(number)]))
    async for _stream, line in handle.output(jobid):
        print(f"{number} squared is {line}")
    return (await handle.result(jobid)).result


async def main():
    async with flux.aio.connect() as handle:
        print(await asyncio.gather(*(square(handle, number) for number in (2, 3, 4))))


asyncio.run(main())

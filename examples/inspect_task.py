"""Twenty small tasks for Inspect, each of which needs a line that the agent has read long before.

docs/outcomes.md shows how to run them through pleat.
"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import Tool, tool

PAGES = 12


def code_of(book: int) -> str:
    return f"CODE_{(book + 1) * 7919}"


@tool
def read() -> Tool:
    async def execute(book: int, page: int) -> str:
        """Returns one page of a book.

        Args:
            book: The number of the book.
            page: The number of the page, from 1.
        """
        lines = [f"Page {page}, line {line}: the keeper walks on and notes the weather." for line in range(30)]
        if page == book % PAGES + 1:
            lines.insert(15, f"The door_code is {code_of(book)}.")
        return "\n".join(lines)

    return execute


@task
def door_codes() -> Task:
    prompt = f"Read pages 1 to {PAGES} of book {{}}, one at a time. Then tell me the door_code."
    samples = [Sample(input=prompt.format(book), target=code_of(book)) for book in range(20)]
    return Task(dataset=samples, solver=[use_tools(read()), generate()], scorer=includes(), message_limit=60)

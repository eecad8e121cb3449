"""Carries `tags` blocks into threads, which do not inherit context as tasks do."""

from types import ModuleType
from typing import Any

from tokenbook.capture.tracker import blocks
from tokenbook.capture.tracker.patches import Method, Patches


def hook(library: ModuleType, patches: Patches) -> None:
    def around_start(start: Method) -> Method:
        def tracked(thread: Any) -> None:
            if patches.are_active and (lent := blocks.in_force()):
                run = thread.run

                def run_with_tags() -> None:
                    del thread.run
                    blocks.lend(lent)
                    run()

                thread.run = run_with_tags
            start(thread)

        return tracked

    def around_submit(submit: Method) -> Method:
        def tracked(pool: Any, job: Method, /, *arguments: Any, **keywords: Any) -> Any:
            if not (patches.are_active and (submitted_in := blocks.in_force())):
                return submit(pool, job, *arguments, **keywords)
            with blocks.only([]):  # A worker that this starts will serve other blocks too.
                return submit(pool, blocks.only(submitted_in)(job), *arguments, **keywords)

        return tracked

    if library.__name__ == "threading":
        patches.wrap(library.Thread, "start", around_start)
    else:
        patches.wrap(library.ThreadPoolExecutor, "submit", around_submit)

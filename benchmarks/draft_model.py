"""SmolLM2-135M drafting for SmolLM2-1.7B: greedy chats, one at a time or `--streams` at once, beside no drafter."""

import argparse
import statistics
import time

from inflight import LLM, SamplingParams

MODEL, DRAFTER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
FORMS = (
    "Write a story about {}.",
    "Explain how {} works.",
    "Give me five tips for buying {}.",
    "Who invented {}, and why?",
)
THINGS = ("a lighthouse", "a bicycle", "a telescope", "a piano", "a compass", "a fridge", "a camera", "a clock")
QUESTIONS = [form.format(thing) for thing in THINGS for form in FORMS]


def timed(llm: LLM, questions: list[str], tokens: int) -> tuple[float, list[list[int]]]:
    """Output tokens a second, with the prompts' time counted."""
    llm.loop.reset_prefix_cache()
    start = time.perf_counter()
    answers = llm.chat(
        [[{"role": "user", "content": each}] for each in questions], SamplingParams(max_tokens=tokens, temperature=0)
    )
    return sum(len(each.token_ids) for each in answers) / (time.perf_counter() - start), [
        each.token_ids for each in answers
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    options, ratios = parser.parse_args(), []
    with LLM(MODEL) as plain, LLM(MODEL, speculate=DRAFTER) as drafting:
        for number in range(options.rounds):
            questions = [QUESTIONS[(5 * number + stream) % len(QUESTIONS)] for stream in range(options.streams)]
            # They take turns to go first, since a machine's speed drifts.
            runs = {llm: timed(llm, questions, options.tokens) for llm in (plain, drafting)[:: -1 if number % 2 else 1]}
            (before, expected), (after, tokens) = runs[plain], runs[drafting]
            assert tokens == expected, "speculation changed a token"
            ratios.append(after / before)
            print(f"{before:.1f} and {after:.1f} tokens/s, ratio {ratios[-1]:.3f}", flush=True)
        accepted, drafted = drafting.loop.stats().accepted_draft_tokens, drafting.loop.stats().draft_tokens
        print(f"Median ratio {statistics.median(ratios):.3f}; {accepted} of {drafted} drafts accepted")

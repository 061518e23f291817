"""What `lehr batch` shows of a step with rewards: its answers once they are sampled, and else its prompts."""

from dataclasses import asdict
from typing import Any

from lehr.data.answer_rows import answer_rows
from lehr.report import answers
from lehr.report.answers import Group
from lehr.resolve.job import Job


def describe_answers(job: Job, step: int) -> dict[str, Any]:
    """`rows` has one for each answer."""
    tasks = job.corpus.step_tasks(job.plan)[step]
    groups = answers.read(job.folder.answers, step) or []
    # What a run left before its first checkpoint does not bind its run file.
    if [group.prompt_ids for group in groups] != [task.ids for task in tasks]:
        groups = [Group(task.source, task.origin, task.prompt, task.ids, []) for task in tasks]
        return {"groups": list(map(asdict, groups))}

    rows = []
    for group in groups:
        for answer in group.answers:
            width = len(group.prompt_ids) + len(answer.ids) - 1
            row = answer_rows([group.prompt_ids], [answer.ids], width, job.tokenizer.eos_id)
            rows.append(
                {
                    "source": group.source,
                    "has_samples": True,
                    "origins": [group.origin],
                    "input_ids": row.input_ids[0].tolist(),
                    "labels": row.labels[0].tolist(),
                    "reward": answer.reward,
                    "advantage": answer.advantage,
                }
            )
    return {
        "input_tokens": sum(len(row["input_ids"]) for row in rows),
        "target_tokens": sum(len(answer.ids) for group in groups for answer in group.answers),
        "rows": rows,
        "groups": list(map(asdict, groups)),
    }

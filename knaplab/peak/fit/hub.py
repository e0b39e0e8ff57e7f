"""The worker that downloads a model's ``config.json``, and nothing else."""

from pathlib import Path

from knaplab.errors import InvalidProblem
from knaplab.peak.fit.configuration import MOST_BYTES
from knaplab.solvers.support.child import serve


def fetch(name: str) -> bytes | InvalidProblem:
    from huggingface_hub import errors, hf_hub_download

    instead = "or give its config.json"
    try:
        with Path(hf_hub_download(name, "config.json")).open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except errors.GatedRepoError:
        advice = f"is gated: accept its terms on the Hub and set HF_TOKEN, {instead}"
    except errors.RepositoryNotFoundError:
        advice = f"is unknown or private on the Hub: check the name or set HF_TOKEN, {instead}"
    except errors.LocalEntryNotFoundError:
        advice = f"could not be fetched: check the name and the connection to the Hub, {instead}"
    except errors.EntryNotFoundError:
        advice = "has no config.json on the Hub: name a model for transformers"
    except (OSError, ValueError) as error:
        advice = f"could not be fetched ({type(error).__name__}): try again, {instead}"
    return InvalidProblem(f"The model {name!r} {advice}.")


if __name__ == "__main__":
    serve(lambda name, _: fetch(name))

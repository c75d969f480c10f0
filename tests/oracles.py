"""The environments that the slow tests need. `python -m tests.oracles` installs them ahead of the tests."""

from tests.environments import TORCH, all_extras, declared, environment, lowest

TRANSFORMERS = ["transformers==5.27.1", "trl==1.20.0", "datasets==5.2.0", "tokenizers==0.23.3"]
# `make test-install` has the other two. Old releases of torch come only with gigabytes of CUDA libraries.
LOWEST_EXTRAS = sorted(all_extras() - {"torch", "prefect"})
REQUIREMENTS = {
    "transformers": [TORCH, *TRANSFORMERS, *dict.fromkeys(declared("text", "audio", "image"))],
    "lowest": [*lowest(*LOWEST_EXTRAS), "pytest", "hypothesis"],
    "datatrove": ["datatrove[processing]==0.10.1", "orjson", "spacy"],
    "megatron": ["--no-deps", "megatron-core==0.16.1"],
}


def python_of(name):
    return environment(name, REQUIREMENTS[name])


if __name__ == "__main__":
    for name in REQUIREMENTS:
        python_of(name)

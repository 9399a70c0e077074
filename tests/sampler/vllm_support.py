from trimtab.core.records import Knobs
from trimtab.models.architecture import read_architecture
from trimtab.models.files import locate
from trimtab.models.settling import settle_tuning
from trimtab.recipe.schema import Tuning
from trimtab.sampler.generation import Endings
from trimtab.sampler.vllm import VllmSampler


def make_vllm(folder, end_ids=(2,), decode=str, devices=(), **tuning):
    files = locate(str(folder), None)
    tuning = settle_tuning(Tuning(**{"dtype": "float32"} | tuning), files)
    architecture, endings, knobs = read_architecture(files, False), Endings(end_ids, decode), Knobs("cpu", 64, False, 5)
    return VllmSampler(files, architecture, tuning, endings, knobs, longest=90, devices=devices)

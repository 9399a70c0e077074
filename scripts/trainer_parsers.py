"""Installs verl's and Trinity-RFT's parsers into `.parsers`, for the slow tests of `trimtab export`.

They cannot go in `.venv`: Hydra needs an older ANTLR than math-verify gets, and the two trainers need different
releases of transformers. Only the processes that check an export have this folder on their path.
"""

from environment import packages_without_dependencies

PACKAGES = (
    *("verl==0.9.1", "trinity-rft==0.6.0"),
    *("hydra-core==1.3.2", "omegaconf==2.3.0", "antlr4-python3-runtime==4.9.3"),
    # What their checks import, beside the packages of .venv.
    *("tensordict==0.16.1", "torchdata==0.11.0", "codetiming==1.4.0", "sqlalchemy==2.1.10"),
    *("pyvers==0.2.3", "orjson==3.13.0", "importlib-metadata==10.2.0", "zipp==4.1.2", "six==1.17.0"),
)

if __name__ == "__main__":
    packages_without_dependencies("parsers", PACKAGES)

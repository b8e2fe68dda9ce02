"""ppdiffusers' own blocks, without the rest of that package.

Importing all of it needs PaddleNLP and an old huggingface_hub, which PaddleFormers rules out. So
its packages' `__init__` files are passed over, and what the blocks never call is stood in for.
"""

import importlib
import importlib.util
import sys
import types
from unittest import mock

(_FOLDER,) = importlib.util.find_spec("ppdiffusers").submodule_search_locations
for _name, _path in (("ppdiffusers", _FOLDER), ("ppdiffusers.models", f"{_FOLDER}/models")):
    sys.modules[_name] = types.ModuleType(_name)
    sys.modules[_name].__path__ = [_path]
sys.modules["ppdiffusers.utils"] = mock.MagicMock(USE_PEFT_BACKEND=False)
for _name in ("transformers", "models.attention_processor"):
    sys.modules[f"ppdiffusers.{_name}"] = mock.MagicMock()

normalization = importlib.import_module("ppdiffusers.models.normalization")
resnet = importlib.import_module("ppdiffusers.models.resnet")

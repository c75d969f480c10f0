"""Score raw rows, without the dataset: python ludwig_predict.py FOLDER '[{"dep_delay": 95, "carrier": "UA"}]'"""

import json
import sys

from ludwig.api import LudwigModel

import etl
from etl.integrations import ludwig

model, fitted = LudwigModel.load(sys.argv[1], backend="local"), etl.Preprocessor(f"{sys.argv[1]}/fitted")
print(json.dumps(ludwig.predict(model, fitted, json.loads(sys.argv[2]))))

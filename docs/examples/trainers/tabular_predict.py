"""Score raw rows, without the dataset: python tabular_predict.py FOLDER/model '[{"dep_delay": 95, "carrier": "UA"}]'"""

import json
import sys

import pandas as pd
from pytorch_tabular import TabularModel

model = TabularModel.load_model(sys.argv[1])
print(model.predict(pd.DataFrame(json.loads(sys.argv[2]))).to_json(orient="records"))

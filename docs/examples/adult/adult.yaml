# UCI Adult (Barry Becker and Ronny Kohavi), as it is distributed. Put adult.data and adult.test beside this file.
source:
  path: {train: adult.data, test: adult.test}
  columns: [age, workclass, fnlwgt, education, education_num, marital_status, occupation, relationship, race, sex,
            capital_gain, capital_loss, hours_per_week, native_country, income]
output: datasets/adult
# The labels of the test file end in a full stop.
map:
  income: {"<=50K.": "<=50K", ">50K.": ">50K"}
features:
  numbers: {type: number, columns: [age, fnlwgt, education_num, capital_gain, capital_loss, hours_per_week]}
  categories:
    type: category
    columns: [workclass, education, marital_status, occupation, relationship, race, sex, native_country]
    encoding: one_hot
  label: {type: label, column: income}

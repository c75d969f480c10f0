# Each purchase is a row, and its product's category is the label. train.py fetches the tables and builds this spec.
# All products of a basket have one time, so none of them is in another's history.
source: {path: journey/transactions.parquet, time: transaction_timestamp}
output: datasets/purchases
tables:
  products: {path: journey/products.parquet}
  households: {path: journey/demographics.parquet}
join:
  - {table: products, key: product_id, columns: [product_category]}
  - {table: households, key: household_id, columns: [age, income, household_size]}
aggregate:
  - table: source    # the household's own earlier purchases
    key: household_id
    last: 50
    columns: {bought: list(product_category), paid: list(sales_value)}
  - table: source
    key: household_id
    window: [7d, 30d]
    columns: {visits: count(distinct basket_id), spend: sum(sales_value)}
filter:
  - basket_id % 10 = 0    # a tenth of the baskets, to train quickly; histories still hold them all
  - product_category is not null
split: {time: transaction_timestamp, cutoffs: {validation: 2017-11-01}}
features:
  bought: {type: category, column: bought}
  paid: {type: number, column: paid, transform: log1p}
  recent: {type: number, columns: ["visits_*", "spend_*"], missing: 0, transform: log1p}
  household: {type: category, columns: [age, income, household_size], encoding: one_hot}
  next: {type: label, column: product_category}

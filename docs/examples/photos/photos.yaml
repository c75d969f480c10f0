# Each photo with its product's row of a table. generate.py says how to run this example.
source: raw/photos.csv
output: datasets/photos
tables:
  products: {path: raw/products.csv}
join:
  - {table: products, key: product}
# All photos of a product share a split, or validation would show the model what it was trained on.
split: {fractions: {train: 0.75, validation: 0.25}, by: product, stratify: fruit}
features:
  pixel_values: {type: image, column: photo, processor: "${MODEL:-microsoft/resnet-50}"}
  numbers: {type: number, columns: [grams], transform: log1p}
  origin: {type: category, column: origin, encoding: one_hot}
  labels: {type: label, column: fruit}
  photo: {type: copy, column: photo}

source: {path: ../../../out/raw/clicks}
output: ../../../out/clicks
split: {fractions: {train: 0.99, validation: 0.01}}
features:
  dense: {type: number, columns: [price, visits], transform: log1p}
  sparse: {type: category, columns: [site, advert, device], min_count: 5}
  label: {type: label, column: clicked}

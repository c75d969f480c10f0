# Will a user click on an item? nights.py says how to run this example.
source: {path: lake/impressions, time: at}    # a Delta table; `at` is the moment of the prediction
output: datasets/recommender
tables:
  events: {path: lake/events, time: at, delay: 10m}    # an event reaches the server 10 minutes late
  users: {sql: select * from users, connection: "${SHOP_DB}", cursor: user_id}
  prices: {sql: select * from prices, connection: "${SHOP_DB}", cursor: valid_from, time: valid_from}
join:
  - {table: users, key: user_id}
  - {table: prices, key: item_id}    # the price at that moment
aggregate:
  - {table: events, key: user_id, window: 3d, last: 10, columns: {history: list(item_id)}}
  - table: events
    key: user_id
    window: 3d
    where: kind = 'buy'
    columns: {buys: count(*), spend: sum(amount)}
retain: 7d
split: {time: at, last: {validation: 1d}, gap: 1h}    # the newest day is held out, and trained on tomorrow
features:
  id: {type: copy, column: id}
  item: {type: category, column: item_id, shared: items, max_size: 60}
  history: {type: category, column: history, shared: items, max_size: 60}
  country: {type: category, column: country, max_size: 10}
  numbers: {type: number, columns: [price, buys, spend], missing: 0, transform: log1p}
  clicked: {type: label, column: clicked}
checks:
  matched: 99%

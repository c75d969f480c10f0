# An hour before a flight is due to leave: will it arrive more than 15 minutes late?
source: {path: ../../../out/raw/new-york/flights, time: predicted_at}
output: ../../../out/flights
tables:
  planes: {path: ../../../out/raw/new-york/planes.parquet}
  # A row has the hour's start as its time, and is complete only when the hour is over.
  weather: {path: ../../../out/raw/new-york/weather.parquet, time: time_hour, delay: 1h}
  # A delay is known once the flight has left, and not at its scheduled time.
  departures: {path: ../../../out/raw/new-york/flights, time: departed_at, filter: dep_delay is not null}
join:
  - {table: planes, key: tailnum, columns: [year, seats], prefix: plane_}
  - {table: weather, key: origin, columns: [temp, humid, wind_speed, precip, pressure, visib], max_age: 3h}
aggregate:
  - table: departures
    key: origin
    window: [1h, 6h]
    columns: {departures: count(*), airport_delay: avg(dep_delay)}
  - {table: departures, key: carrier, window: 3h, columns: {carrier_delay: avg(dep_delay)}}
split:
  fractions: {train: 0.8, validation: 0.2}
  time: predicted_at
features:
  # The timetable.
  numbers: {type: number, columns: [distance, sched_dep_time, sched_arr_time]}
  categories: {type: category, columns: [carrier, origin, dest, hour], min_count: 20}
  # What the other tables add.
  joined:
    type: number
    columns: ["plane_*", temp, humid, wind_speed, precip, pressure, visib, "departures_*", "airport_delay_*", carrier_delay]
    scale: quantile_normal
    missing: median
  late: {type: label, column: late}

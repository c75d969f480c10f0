# As a flight takes off: will it arrive more than 15 minutes late?
source:
  path: ../../../out/raw/flights
output: ../../../out/flights
split:
  fractions: {train: 0.9, validation: 0.1}
features:
  numbers: {type: number, columns: [dep_delay, distance, sched_dep_time, sched_arr_time], scale: robust}
  categories: {type: category, columns: [month, day, carrier, origin, dest, tailnum], min_count: 20}
  late: {type: label, column: late}

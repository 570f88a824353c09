# As found.yaml, for the sealed copy.
mended:
  a keyring is rebuilt from a restored config whose key has left the copy:
    setup: {escrow: true, previous_keys: 0, former_key: generated}
    steps:
    - [restore, {ago: 6, ring: kept, configs: old, workload: kept, applied: true}]
    - [restore, {ago: 9, ring: lost, configs: added, workload: lost, applied: false}]
    - [settle, {seed: 556}]
undone:
  a_key_is_sealed_before_it_writes:
    breaks: escrowed
    setup: {escrow: true}
    steps:
    - [refuse_the_copy, {by: admission}]
    - [rotate, {trigger: 1}]
    - [run_on, {seed: 0}]
  the_copy_is_pruned_only_after_a_check:
    breaks: stays sealed
    setup: {escrow: true, previous_keys: 0, resources: [widgets.example.com]}  # so that the pods stay ready
    steps:
    - [rotate, {trigger: 1}]
    - [run_on, {seed: 0}]
    - [restore_etcd, {ago: 5}]
    - [run_on, {seed: 0}]
  the_copy_keeps_what_the_keyring_lacks:
    breaks: stays sealed
    setup: {escrow: true, previous_keys: 0, resources: [widgets.example.com]}  # so that the pods stay ready
    steps:
    - [rotate, {trigger: 1}]
    - [run_on, {seed: 0}]
    - [restore, {ago: 0, ring: lost, configs: kept, workload: kept, applied: false}]
    - [restore_etcd, {ago: 5}]
    - [run_on, {seed: 0}]

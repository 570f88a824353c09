# Shrunk walks: of the faults that they found, and of past faults that they find with the mend undone.
mended:
  a restored keyring leads a KMS name back to the key that it once stood for:
    setup: {replicas: 2, previous_keys: 0}
    steps:
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///a.sock', volumes: [{name: one}, {name: two}]}}]
    - [run_on, {seed: 824}]
    - [edit, {path: key.plaintext, value: {}}]
    - [run_on, {seed: 644}]
    - [move_to_a_kms, {name: c}]
    - [wait_for, {phase: Migrating, seed: 282}]
    - [restore, {ago: 4, ring: old, configs: kept, workload: old, applied: false}]
    - [run_on, {seed: 184}]
    - [settle, {seed: 328}]
  swept outlasts a stall in mid-rotation:
    setup: {previous_keys: 0}
    steps:
    - [edit, {path: keepKeys, value: [$active]}]
    - [move_to_a_kms, {name: a}]
    - [wait_for, {phase: Migrating, seed: 142}]
    - [move_to_a_kms, {name: c}]
    - [wait_for, {phase: Idle, seed: 533}]
    - [restore, {ago: 4, ring: old, configs: old, workload: kept, applied: false}]
    - [wait_for, {phase: Idle, seed: 656}]
    - [settle, {seed: 546}]
  a missing kubeconfig crashes the check of a KMS guest:
    setup: {key: kms}
    steps:
    - [edit, {path: apiServer.kubeconfig, value: {secretName: missing, dataKey: kubeconfig, server: 'https://one'}}]
    - [wait_for, {phase: Migrating, seed: 787}]
  a paused policy says swept after a restore:
    setup: {}
    steps:
    - [wait_for, {phase: Idle, seed: 710}]
    - [restore_etcd, {ago: 9}]
    - [pause, {paused: true}]
    - [wait, {ticks: 5, haste: 8, seed: 740}]
    - [wait_for, {phase: WritePromote, seed: 504}]
  Verified outlasts a reconcile that keeps ending early:
    setup: {kind: StaticPod, previous_keys: 0}
    steps:
    - [restore_etcd, {ago: 2}]
    - [lag, {haste: 4, seed: 162}]
    - [restore, {ago: 1, ring: lost, configs: lost, workload: lost, applied: true}]
    - [wait_for, {phase: WritePromote, seed: 260}]
    - [wait, {ticks: 1, haste: 2, seed: 981}]
  before 1.34 an unreadable CRD keeps a key from being put back:
    setup: {reloads: true, resources: ['*.*'], previous_keys: 0, minor: 33}
    steps:
    - [rotate, {trigger: 18}]
    - [restore_etcd, {ago: 4}]
    - [settle, {seed: 374}]
  a restored keyring drops a target that has written:
    setup: {reloads: true}
    steps:
    - [move_to_a_kms, {name: c}]
    - [wait_for, {phase: WritePromote, seed: 921}]
    - [restore, {ago: 6, ring: old, configs: old, workload: kept, applied: true}]
    - [settle, {seed: 31}]
  a rebuilt keyring sweeps under a key_id that it has not tried:
    setup: {key: kms}
    steps:
    - [rotate_kms_key, {key: a, fails: Decrypt}]
    - [restore, {ago: 3, ring: lost, configs: kept, workload: kept, applied: true}]
    - [wait_for, {phase: WritePromote, seed: 859}]
  Ready excepts what a census has found, and no sweep reaches:
    setup: {resources: [secrets, cronjobs.batch], datastore: true}
    steps:
    - [switch_batch_group, {'on': false}]
    - [rotate, {trigger: 1}]
    - [settle, {seed: 2}]
  with no pod running, a restored keyring gives up a KMS target that has written:
    setup: {replicas: 2, former_key: kms, like_vault: true}
    steps:
    - [move_to_a_kms, {name: b}]
    - [run_on, {seed: 372}]
    - [move_to_a_kms, {name: c}]
    - [wait_for, {phase: Migrating, seed: 965}]
    - [restore, {ago: 9, ring: old, configs: old, workload: kept, applied: true}]
    - [settle, {seed: 970}]
  a HostedControlPlane's etcd is restored under a retired KMS key:
    setup: {kind: HostedControlPlane, former_key: kms, disabled: canary}
    steps:
    - [restore_etcd, {ago: 4}]
    - [settle, {seed: 762}]
  swept outlasts a lost keyring:
    setup: {}
    steps:
    - [restore_etcd, {ago: 1}]
    - [restore, {ago: 9, ring: old, configs: kept, workload: lost, applied: true}]
    - [wait, {ticks: 16, haste: 3, seed: 574}]
  an unready static pod with no keyring is not asked why:
    setup: {kind: StaticPod, previous_keys: 0}
    steps:
    - [restore_etcd, {ago: 1000}]
    - [restore, {ago: 3, ring: lost, configs: added, workload: kept, applied: false}]
    - [recreate_policy, {}]
    - [settle, {seed: 426}]
  a HostedControlPlane says why its guest cannot be checked:
    setup: {kind: HostedControlPlane}
    steps:
    - [use_kubeconfig_of, {tenant: two}]
    - [settle, {seed: 329}]

  the sealed copy is written again at every check, as its pending trigger is not read back:
    setup: {escrow: true}
    steps:
    - [rotate, {trigger: 1}]
    - [move_to_a_kms, {name: a}]
    - [edit, {path: key.kms.endpoint, value: 'unix:///nothing.sock'}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 0}]
    - [edit, {path: key.generated, value: {}}]
    - [edit, {path: rotation.trigger, value: null}]
    - [settle, {seed: 0}]
  without attestation, a restored etcd loses the sealed key of its values:
    setup: {escrow: true, previous_keys: 0, resources: [widgets.example.com], disabled: canary}
    steps:
    - [edit, {path: apiServer.attestation, value: Disabled}]
    - [rotate, {trigger: 1}]
    - [run_on, {seed: 0}]
    - [restore_etcd, {ago: 5}]
    - [wait, {ticks: 12, haste: 8, seed: 0}]
  before 1.34, a resource that has left the config hides restored plaintext:
    setup: {kind: HostedControlPlane, key: kms, previous_keys: 0, disabled: canary, minor: 33}
    steps:
    - [edit, {path: key.generated, value: {}}]
    - [settle, {seed: 0}]
    - [restore_etcd, {ago: 1000}]
    - [settle, {seed: 0}]
  a new keyring's target leaves no room for the export's alias of the same KMS key:
    setup: {key: kms, encrypted: true, previous_keys: 0, resources: [secrets, configmaps]}
    steps:
    - [edit, {path: resources, value: ['*.*']}]
    - [settle, {seed: 0}]
    - [lose_namespace, {ago: 0, restored: false}]
    - [settle, {seed: 0}]
  a restored keyring does not know of the resource that keeps the pods from starting:
    setup: {escrow: true}
    steps:
    - [recover_from_a_snapshot, {ago: 0}]
    - [settle, {seed: 506}]
    - [edit, {path: resources, value: [cronjobs.batch, configmaps]}]
    - [wait_for, {phase: Idle, seed: 157}]
    - [restore, {ago: 1000, ring: old, configs: old, workload: old, applied: false}]
    - [settle, {seed: 975}]
  a restored keyring brings back a KMS key that has been retired since:
    setup: {key: kms, kind: StatefulSet, disabled: attestation}
    steps:
    - [edit, {path: key.generated, value: {}}]
    - [settle, {seed: 0}]
    - [rotate, {trigger: 1}]
    - [settle, {seed: 0}]
    - [restore, {ago: 6, ring: old, configs: kept, workload: kept, applied: false}]
    - [retire_unused_plugins, {}]
    - [settle, {seed: 0}]
  a new keyring gives a wildcard the alias that a lost one gave to another resource:
    setup: {key: kms, encrypted: true, resources: [secrets]}
    steps:
    - [edit, {path: resources, value: [secrets, cronjobs.batch]}]
    - [settle, {seed: 0}]
    - [edit, {path: resources, value: [secrets, cronjobs.batch, widgets.example.com]}]
    - [settle, {seed: 0}]
    - [edit, {path: key.plaintext, value: {}}]
    - [edit, {path: resources, value: [widgets.example.com, '*.']}]
    - [move_to_a_kms, {name: a}]
    - [lose_namespace, {ago: 0, restored: false}]
    - [settle, {seed: 0}]
  revokedKeys names a key that a restore has brought back while the policy is paused:
    setup: {}
    steps:
    - [back_up, {}]
    - [revoke, {key: $active}]
    - [settle, {seed: 0}]
    - [edit, {path: paused, value: true}]
    - [restore, {ago: 3, ring: kept, configs: added, workload: kept, applied: false}]
    - [wait, {ticks: 16, haste: 1, seed: 0}]
  removing the datastore forgets that a sweep missed a group that is switched off:
    setup: {datastore: true, resources: [secrets, cronjobs.batch]}
    steps:
    - [switch_batch_group, {'on': false}]
    - [run_on, {seed: 0}]
    - [rotate, {trigger: 1}]
    - [run_on, {seed: 0}]
    - [run_on, {seed: 0}]
    - [edit, {path: datastore, value: null}]
    - [settle, {seed: 0}]
  swept stays true when an older keyring is restored and its config is lost:
    setup: {reloads: true, previous_keys: 0}
    steps:
    - [rotate, {trigger: 1}]
    - [wait_for, {phase: Retiring, seed: 0}]
    - [edit, {path: key.plaintext, value: {}}]
    - [settle, {seed: 0}]
    - [connect_guest, {reachable: false}]
    - [restore, {ago: 4, ring: old, configs: lost, workload: kept, applied: false}]
    - [wait, {ticks: 16, haste: 8, seed: 0}]
  an_old_config_secret_does_not_outrank_a_keyring_that_began_after_a_release:
    setup: {previous_keys: 0, neighbour: true}
    steps:
    - [edit, {path: key.generated.cipher, value: aescbc}]
    - [release, {delete_keyring: true}]
    - [settle, {seed: 367}]
    - [restore_a_missing_secret, {ago: 6, number: 3}]
    - [settle, {seed: 225}]
  a_group_that_is_switched_on_again_is_swept:
    setup: {resources: ["*.*"], disabled: attestation, managed: false}
    steps:
    - [switch_batch_group, {"on": false}]
    - [run_on, {seed: 834}]
    - [edit, {path: rotation.window, value: {schedule: never, duration: 2m}}]
    - [settle, {seed: 835}]
  swept outlasts a restore that leaves no pod Ready:
    setup: {previous_keys: 0, disabled: attestation}
    steps:
    - [restore_etcd, {ago: 4}]
    - [edit, {path: key.kms, value: {name: kms-a, endpoint: 'unix:///a2.sock', sidecars: [{name: two, image: one}], volumes: [{name: one}, {name: two}]}}]
    - [wait_for, {phase: WritePromote, seed: 467}]
    - [run_on, {seed: 230}]
  a promotion is taken back to a key that no pod can read:
    setup: {key: kms, previous_keys: 0, disabled: attestation}
    steps:
    - [edit, {path: escrow.recipients, value: [age1$default]}]
    - [edit, {path: key.secretRef, value: {name: key-1}}]
    - [edit, {path: keepKeys, value: [$active, $previous]}]
    - [edit, {path: rotation.hooks, value: [{before: Migrating, cronJob: backup}, {before: ReadOnlyDeploy, cronJob: missing}]}]
    - [settle, {seed: 65}]
    - [move_to_a_kms, {name: c}]
    - [revoke, {key: $active}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 38}]
    - [wait_for, {phase: Idle, seed: 75}]
    - [move_to_a_kms, {name: a}]
    - [wait_for, {phase: WritePromote, seed: 488}]
    - [wait_for, {phase: Idle, seed: 651}]
    - [restore, {ago: 9, ring: old, configs: old, workload: kept, applied: true}]
    - [wait_for, {phase: Migrating, seed: 551}]
  nothing names the dead plugin of a key that only reads:
    setup: {reloads: true, former_key: kms, previous_keys: 0}
    steps:
    - [switch_delivery, {}]
    - [run_on, {seed: 963}]
    - [restore, {ago: 4, ring: old, configs: old, workload: kept, applied: false}]
    - [retire_unused_plugins, {}]
    - [settle, {seed: 599}]
  an import keeps a target that has no plugin:
    setup: {}
    steps:
    - [edit, {path: key.kms, value: {name: kms-b, endpoint: 'unix:///nothing.sock'}}]
    - [wait, {ticks: 5, haste: 8, seed: 790}]
    - [edit, {path: resources, value: [gadgets.example.com]}]
    - [import_export, {ago: 0, tenant: 0}]
    - [settle, {seed: 690}]
  a keyring that has moved is never sealed, and asks for no approval:
    setup: {escrow: true}
    steps:
    - [lose_namespace, {ago: 0, restored: true}]
    - [delete_the_copy, {definition: false}]
    - [settle, {seed: 1}]
  swept outlasts a restore during a hold:
    setup: {previous_keys: 1}
    steps:
    - [edit, {path: rotation.holdBefore, value: [WritePromote]}]
    - [rotate, {trigger: 1}]
    - [wait, {ticks: 5, haste: 20, seed: 1}]
    - [restore_etcd, {ago: 1000}]
    - [wait, {ticks: 20, haste: 20, seed: 1}]
  settings_are_tried_against_a_key_under_an_alias:
    setup: {key: kms, previous_keys: 0}
    steps:
    - [edit, {path: resources, value: [configmaps]}]
    - [settle, {seed: 1}]
    - [edit, {path: key.kms, value: {name: kms-a, endpoint: 'unix:///a.sock', volumes: [{name: two}]}}]
    - [settle, {seed: 2}]
  a_plugin_that_a_pod_has_read_with_is_not_taken_back:
    setup: {key: kms, escrow: true}
    steps:
    - [restore_a_missing_secret, {ago: 3, number: 0}]
    - [settle, {seed: 149}]
    - [rotate, {trigger: 82}]
    - [settle, {seed: 982}]
    - [switch_delivery, {}]
    - [settle, {seed: 324}]
    - [recover_from_a_snapshot, {ago: 9}]
    - [settle, {seed: 810}]
    - [lose_namespace, {ago: 1000, restored: true}]
    - [wait, {ticks: 5, haste: 1, seed: 198}]
    - [rotate_kms_key, {key: a, fails: Encrypt}]
    - [run_on, {seed: 731}]
  failovers_do_not_put_a_check_off:
    setup: {escrow: true}
    steps:
    - [refuse_the_copy, {by: rights}]
    - [run_on, {seed: 576}]
    - [fail_over, {}]
    - [run_on, {seed: 144}]
    - [fail_over, {}]
    - [run_on, {seed: 475}]
  a_guest_that_waits_for_a_slot_is_checked:
    setup: {reloads: true, previous_keys: 0, neighbour: true, escrow: true}
    steps:
    - [rotate, {trigger: 40}]
    - [wait, {ticks: 5, haste: 8, seed: 79}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 260}]
    - [rotate, {trigger: 61}]
    - [restore_etcd, {ago: 4}]
    - [wait, {ticks: 1, haste: 3, seed: 820}]
    - [wait_for, {phase: Migrating, seed: 306}]
  a_restored_copy_may_name_a_forgotten_kms_key:
    setup: {key: kms, escrow: true}
    steps:
    - [revoke, {key: $active}]
    - [move_to_a_kms, {name: b}]
    - [settle, {seed: 931}]
    - [restore_etcd, {ago: 6}]
    - [run_on, {seed: 609}]
    - [rotate, {trigger: 95}]
    - [settle, {seed: 394}]
    - [recover_from_a_snapshot, {ago: 6}]
  a_dead_plugin_is_taken_back_from_a_pod_that_needs_a_repair:
    setup: {reloads: true}
    steps:
    - [move_to_a_kms, {name: a}]
    - [run_on, {seed: 943}]
    - [restore_etcd, {ago: 1000}]
    - [edit, {path: key.kms, value: {name: kms-b, endpoint: 'unix:///nothing.sock'}}]
    - [settle, {seed: 383}]
  a_restore_with_no_workload_is_repaired_once_there_is_one:
    setup: {former_key: kms, previous_keys: 0}
    steps:
    - [restore, {ago: 9, ring: kept, configs: kept, workload: lost, applied: true}]
    - [restore_etcd, {ago: 6}]
    - [run_on, {seed: 90}]
    - [settle, {seed: 405}]
  a_pod_whose_config_no_export_explains_is_ended:
    setup: {like_vault: true}
    steps:
    - [edit, {path: key.kms, value: {name: kms-b, endpoint: 'unix:///c.sock'}}]
    - [wait_for, {phase: Retiring, seed: 309}]
    - [edit, {path: revokedKeys, value: [$active]}]
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///a.sock'}}]
    - [settle, {seed: 771}]
    - [switch_delivery, {}]
    - [run_on, {seed: 4}]
    - [restore, {ago: 9, ring: lost, configs: added, workload: old, applied: false}]
    - [lag, {haste: 4, seed: 659}]
    - [restore, {ago: 1000, ring: lost, configs: lost, workload: old, applied: true}]
    - [settle, {seed: 101}]
  a_config_with_no_key_needs_no_right_to_seal:
    setup: {escrow: true}
    steps:
    - [decrypt_and_release, {}]
    - [settle, {seed: 268}]
    - [refuse_the_copy, {by: rights}]
    - [revoke, {key: $previous}]
    - [run_on, {seed: 850}]
  without_attestation_no_kms_key_is_tested:
    setup: {replicas: 2, key: kms, disabled: attestation}
    steps:
    - [rotate_kms_key, {key: a, fails: Decrypt}]
    - [wait, {ticks: 16, haste: 2, seed: 40}]
  a_forged_copy_is_no_backup_until_it_is_repaired:
    setup: {replicas: 2, managed: false, escrow: true}
    steps:
    - [move_to_a_kms, {name: a}]
    - [settle, {seed: 724}]
    - [recover_from_a_snapshot, {ago: 2}]
    - [wait_for, {phase: WritePromote, seed: 734}]
    - [alter_the_copy, {how: add a key, number: 2}]
    - [stop_serving_the_copy, {}]
    - [alter_the_copy, {how: name another guest, number: 0}]
    - [settle, {seed: 182}]
    - [recover_from_a_snapshot, {ago: 3}]
  a_group_that_is_off_shows_no_failure_of_the_kms:
    setup: {reloads: true, replicas: 2, key: kms, resources: ['*.*'], previous_keys: 0, datastore: true, neighbour: true}
    steps:
    - [switch_batch_group, {'on': false}]
    - [rotate, {trigger: 42}]
    - [settle, {seed: 716}]
    - [deny_decrypt, {key: a}]
    - [run_on, {seed: 434}]
  a_plugin_that_a_pod_read_with_long_ago_is_taken_back:
    setup: {reloads: true, former_key: kms, previous_keys: 0, escrow: true}
    steps:
    - [edit, {path: previousKeysLimit, value: null}]
    - [settle, {seed: 672}]
    - [edit, {path: key.plaintext, value: {}}]
    - [settle, {seed: 566}]
    - [restore, {ago: 9, ring: old, configs: old, workload: kept, applied: true}]
    - [retire_unused_plugins, {}]
    - [settle, {seed: 291}]
  a_restored_secret_reaches_the_pod_that_still_mounts_it:
    setup: {kind: HostedControlPlane, encrypted: true}
    steps:
    - [revert, {ago: 5}]
    - [settle, {seed: 769}]
    - [restore, {ago: 4, ring: old, configs: old, workload: old, applied: false}]
    - [wait, {ticks: 3, haste: 2, seed: 713}]
  a_key_that_no_keyring_has_had_comes_back_with_its_config:
    setup: {reloads: true, encrypted: true, managed: false}
    steps:
    - [restore, {ago: 0, ring: kept, configs: lost, workload: lost, applied: false}]
    - [lag, {haste: 8, seed: 1}]
    - [restore, {ago: 0, ring: kept, configs: kept, workload: old, applied: false}]
    - [settle, {seed: 2}]
  an_export_brings_back_the_resources_of_a_kms_key:
    setup: {key: kms, resources: ['*.*'], previous_keys: 0}
    steps:
    - [edit, {path: resources, value: null}]
    - [settle, {seed: 1}]
    - [lose_namespace, {ago: 0, restored: false}]
    - [settle, {seed: 219}]
  a_first_contact_that_waits_says_that_a_key_is_lost:
    setup: {key: kms, resources: ['*.*'], previous_keys: 0, encrypted: true}
    steps:
    - [edit, {path: resources, value: [gadgets.example.com]}]
    - [lose_namespace, {ago: 0, restored: false}]
    - [settle, {seed: 538}]
  swept_is_withdrawn_from_a_guest_that_is_silent_in_mid_rotation:
    setup: {resources: [widgets.example.com], previous_keys: 0, former_key: generated}
    steps:
    - [rotate, {trigger: 1}]
    - [wait, {ticks: 1, haste: 1, seed: 1}]
    - [restore_etcd, {ago: 1000}]
    - [connect_guest, {reachable: false}]
    - [wait, {ticks: 16, haste: 8, seed: 560}]
  without_attestation_the_mark_brings_a_kms_key_back:
    setup: {key: kms, resources: [secrets, cronjobs.batch], previous_keys: 0, disabled: attestation}
    steps:
    - [edit, {path: resources, value: [secrets]}]
    - [settle, {seed: 1}]
    - [restore_etcd, {ago: 6}]
    - [settle, {seed: 2}]
  a write of the sealed copy that was refused is never tried again:
    setup: {}
    steps:
    - [change_recipients, {recipients: [age1$default, age1$other]}]
    - [refuse_the_copy, {by: admission}]
    - [run_on, {seed: 16}]
    - [settle, {seed: 267}]
  a pod is unready for want of a key for Secrets, of which a rebuilt keyring knows nothing:
    setup: {previous_keys: 0, encrypted: true}
    steps:
    - [edit, {path: resources, value: ['*.batch']}]
    - [run_on, {seed: 247}]
    - [restore, {ago: 1, ring: lost, configs: kept, workload: kept, applied: true}]
    - [restore_etcd, {ago: 1000}]
    - [settle, {seed: 580}]
  a rebuilt keyring says Ready while a resource of the spec is under a lost key:
    setup: {previous_keys: 0}
    steps:
    - [edit, {path: resources, value: ['*.batch']}]
    - [wait_for, {phase: Migrating, seed: 714}]
    - [edit, {path: key.plaintext, value: {}}]
    - [settle, {seed: 434}]
    - [switch_delivery, {}]
    - [run_on, {seed: 811}]
    - [restore, {ago: 9, ring: kept, configs: old, workload: old, applied: false}]
    - [lag, {haste: 4, seed: 42}]
    - [restore, {ago: 1, ring: lost, configs: old, workload: kept, applied: false}]
    - [run_on, {seed: 837}]
    - [settle, {seed: 758}]
  a restored keyring leads a KMS name to the key that it stood for before a release:
    setup: {key: kms, previous_keys: 0}
    steps:
    - [decrypt_and_release, {}]
    - [settle, {seed: 410}]
    - [edit, {path: key.kms, value: {name: kms-a, endpoint: 'unix:///b.sock', timeout: 3s}}]
    - [settle, {seed: 886}]
    - [lose_namespace, {ago: 9, restored: true}]
    - [settle, {seed: 603}]
  a copy that has outlived a keyring gives one KMS name to a wildcard and a resource:
    setup: {reloads: true, former_key: kms, escrow: true}
    steps:
    - [edit, {path: resources, value: ['*.*', secrets, configmaps]}]
    - [recover_from_a_snapshot, {ago: 6}]
    - [move_to_a_kms, {name: b}]
    - [settle, {seed: 217}]
    - [edit, {path: resources, value: [secrets, '*.']}]
    - [recover_from_a_snapshot, {ago: 6}]
    - [settle, {seed: 572}]
    - [edit, {path: resources, value: [secrets, widgets.example.com, '*.example.com']}]
    - [wait, {ticks: 2, haste: 3, seed: 187}]
    - [restore, {ago: 1000, ring: old, configs: kept, workload: kept, applied: false}]
    - [settle, {seed: 387}]
    - [recover_from_a_snapshot, {ago: 6}]
  a restore brings back a revoked key in the Secret of a former delivery:
    setup: {reloads: true}
    steps:
    - [switch_delivery, {}]
    - [settle, {seed: 1}]
    - [revoke, {key: $active}]
    - [settle, {seed: 2}]
    - [restore, {ago: 9, ring: kept, configs: old, workload: kept, applied: false}]
    - [settle, {seed: 3}]
  a rebuilt keyring sweeps under an untried key_id before the pods are asked for theirs:
    setup: {key: kms, previous_keys: 0, kind: StatefulSet}
    steps:
    - [restart_container, {number: 0}]
    - [rotate_kms_key, {key: a, fails: Decrypt}]
    - [restore, {ago: 1, ring: lost, configs: kept, workload: kept, applied: false}]
    - [run_on, {seed: 1}]
    - [settle, {seed: 2}]
  a plugin that was taken back is never tried again, as the pods are unready for want of it:
    setup: {key: kms, reloads: true, escrow: true, replicas: 2, previous_keys: 0}
    steps:
    - [edit, {path: key.plaintext, value: {}}]
    - [wait_for, {phase: Migrating, seed: 1}]
    - [recover_from_a_snapshot, {ago: 0}]
    - [rotate_kms_key, {key: a, fails: Encrypt}]
    - [run_on, {seed: 1}]
    - [settle, {seed: 2}]
  a plane that is paused after its sweep says that it is up to date after a restore:
    setup: {kind: HostedControlPlane, previous_keys: 0}
    steps:
    - [rotate, {trigger: 1}]
    - [wait_for, {phase: Idle, seed: 1}]
    - [pause, {paused: true}]
    - [restore_etcd, {ago: 1000}]
    - [wait, {ticks: 16, haste: 8, seed: 1}]
    - [settle, {seed: 2}]
  an export with a wildcard is refused by a new keyring that has begun with a resource under it:
    setup: {encrypted: true}
    steps:
    - [edit, {path: resources, value: [secrets, '*.']}]
    - [move_to_a_kms, {name: a}]
    - [settle, {seed: 443}]
    - [edit, {path: resources, value: [configmaps]}]
    - [lose_namespace, {ago: 4, restored: false}]
    - [settle, {seed: 585}]
  a restored keyring has a KMS name that a wildcard has taken since:
    setup: {former_key: kms}
    steps:
    - [edit, {path: previousKeysLimit, value: 0}]
    - [settle, {seed: 1}]
    - [edit, {path: resources, value: ['*.batch']}]
    - [move_to_a_kms, {name: c}]
    - [settle, {seed: 1}]
    - [restore, {ago: 12, ring: old, configs: kept, workload: kept, applied: false}]
    - [settle, {seed: 2}]
  a restored keyring adopts a dead plugin that no pod would load, and never takes it back:
    setup: {kind: StaticPod, replicas: 2, encrypted: true}
    steps:
    - [restore, {ago: 4, ring: old, configs: old, workload: old, applied: false}]
    - [wait, {ticks: 1, haste: 8, seed: 729}]
    - [wait, {ticks: 5, haste: 8, seed: 142}]
    - [edit, {path: key.kms, value: {name: kms-b, endpoint: 'unix:///nothing.sock'}}]
    - [wait, {ticks: 2, haste: 1, seed: 970}]
    - [wait, {ticks: 1, haste: 1, seed: 264}]
    - [restore, {ago: 1, ring: old, configs: old, workload: kept, applied: true}]
    - [settle, {seed: 539}]
  a new keyring says Ready beside a resource that only the lost one encrypted:
    setup: {previous_keys: 0}
    steps:
    - [edit, {path: resources, value: ['*.example.com']}]
    - [settle, {seed: 1}]
    - [edit, {path: resources, value: [secrets]}]
    - [lose_namespace, {ago: 0, restored: false}]
    - [settle, {seed: 2}]
  a target that the pods have loaded is moved to a socket with no plugin:
    setup: {}
    steps:
    - [edit, {path: rotation.holdBefore, value: [WritePromote]}]
    - [settle, {seed: 881}]
    - [switch_delivery, {}]
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///b.sock', timeout: 3s}}]
    - [run_on, {seed: 524}]
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///nothing.sock'}}]
    - [settle, {seed: 648}]
  a release whose kubeconfig stops working after the handover says why it waits:
    setup: {resources: [secrets, configmaps, widgets.example.com]}
    steps:
    - [settle, {seed: 306}]
    - [release, {delete_keyring: true}]
    - [interrupt, {after: 35, by: [use_kubeconfig_of, {tenant: two}], haste: 2}]
    - [wait, {ticks: 3, haste: 8, seed: 48}]
    - [settle, {seed: 539}]
  a snapshot whose copy a tenant has made name another guest is imported with --force:
    setup: {kind: HostedControlPlane, escrow: true}
    steps:
    - [rotate, {trigger: 78}]
    - [settle, {seed: 591}]
    - [alter_the_copy, {how: name another guest, number: 1}]
    - [restore, {ago: 1000, ring: kept, configs: kept, workload: lost, applied: true}]
    - [settle, {seed: 251}]
    - [change_hosted_keys, {active: a, backup: a}]
    - [wait, {ticks: 5, haste: 2, seed: 94}]
    - [recover_from_a_snapshot, {ago: 4}]
    - [settle, {seed: 110}]
  a revoked KMS key that came back with an unused config is imported for a restored etcd:
    setup: {resources: ['*.*']}
    steps:
    - [move_to_a_kms, {name: c}]
    - [settle, {seed: 798}]
    - [revoke, {key: $active}]
    - [move_to_a_kms, {name: b}]
    - [run_on, {seed: 334}]
    - [restore_etcd, {ago: 3}]
    - [restore, {ago: 2, ring: kept, configs: added, workload: lost, applied: false}]
    - [settle, {seed: 250}]
  a keyring is rolled back to before a resource that the spec has dropped too:
    setup: {escrow: true}
    steps:
    - [recover_from_a_snapshot, {ago: 2}]
    - [edit, {path: resources, value: [cronjobs.batch]}]
    - [settle, {seed: 549}]
    - [edit, {path: resources, value: [gadgets.example.com]}]
    - [restore, {ago: 1000, ring: old, configs: lost, workload: old, applied: false}]
    - [run_on, {seed: 488}]
    - [run_on, {seed: 905}]
  a config and a keyring are rolled back to before the namespaces were encrypted:
    setup: {reloads: true, encrypted: true}
    steps:
    - [import_export, {ago: 0, tenant: 0}]
    - [edit, {path: resources, value: ['*.*', secrets, '*.']}]
    - [settle, {seed: 981}]
    - [restore, {ago: 9, ring: old, configs: old, workload: kept, applied: true}]
    - [settle, {seed: 724}]
  a pooled copy is imported beside a reinstalled config with a key of its own:
    setup: {encrypted: true, escrow: true}
    steps:
    - [edit, {path: key.kms, value: {name: kms-b, endpoint: 'unix:///b.sock'}}]
    - [wait, {ticks: 2, haste: 2, seed: 602}]
    - [edit, {path: resources, value: ['*.example.com']}]
    - [settle, {seed: 213}]
    - [recover_from_a_snapshot, {ago: 0}]
    - [settle, {seed: 603}]
  etcd is restored while a rotation waits for a workload that is scaled to zero:
    setup: {key: secretRef, former_key: kms}
    steps:
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///b.sock'}}]
    - [settle, {seed: 11}]
    - [restore_etcd, {ago: 6}]
    - [scale, {replicas: 0}]
    - [rotate, {trigger: 81}]
    - [wait, {ticks: 16, haste: 8, seed: 799}]
  an export has an alias of a KMS key whose sidecar has changed since:
    setup: {former_key: kms, resources: [secrets, configmaps, widgets.example.com], previous_keys: 0, encrypted: true}
    steps:
    - [release, {delete_keyring: true}]
    - [settle, {seed: 982}]
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///c.sock', sidecars: [{name: two, image: two}], volumeMounts: [{name: two, mountPath: /one/two}]}}]
    - [restore_etcd, {ago: 1000}]
    - [settle, {seed: 858}]
  a resource is added under a KMS key whose new version does not decrypt:
    setup: {kind: StaticPod}
    steps:
    - [move_to_a_kms, {name: b}]
    - [settle, {seed: 468}]
    - [rotate_kms_key, {key: b, fails: Decrypt}]
    - [edit, {path: resources, value: ['*.batch']}]
    - [run_on, {seed: 397}]
  a restored keyring has a retired plugin, and the pod is too old to say what it runs:
    setup: {kind: StaticPod, key: kms, previous_keys: 0, minor: 33}
    steps:
    - [move_to_a_kms, {name: c}]
    - [wait_for, {phase: Migrating, seed: 68}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 112}]
    - [restore, {ago: 6, ring: old, configs: old, workload: kept, applied: true}]
    - [retire_unused_plugins, {}]
    - [settle, {seed: 107}]
  a restore needs one KMS name for a wildcard and for a resource that has left it:
    setup: {previous_keys: 0}
    steps:
    - [edit, {path: resources, value: [cronjobs.batch]}]
    - [settle, {seed: 916}]
    - [restore, {ago: 0, ring: lost, configs: added, workload: old, applied: true}]
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///a.sock'}}]
    - [edit, {path: resources, value: ['*.', secrets]}]
    - [settle, {seed: 157}]
    - [edit, {path: key.generated, value: {}}]
    - [run_on, {seed: 743}]
    - [edit, {path: resources, value: [secrets]}]
    - [settle, {seed: 730}]
    - [restore_etcd, {ago: 9}]
    - [settle, {seed: 283}]
  a restore needs one KMS name in two places, while the pods are ready:
    setup: {previous_keys: 0}
    steps:
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///a.sock'}}]
    - [edit, {path: resources, value: [secrets, '*.batch']}]
    - [settle, {seed: 1}]
    - [edit, {path: key.generated, value: {}}]
    - [settle, {seed: 2}]
    - [edit, {path: resources, value: [secrets, cronjobs.batch]}]
    - [settle, {seed: 3}]
    - [restore_etcd, {ago: 9}]
    - [settle, {seed: 4}]
  a restore needs one KMS name in two places, and another writes, so it takes an approval:
    setup: {previous_keys: 0}
    steps:
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///a.sock'}}]
    - [edit, {path: resources, value: [secrets, '*.batch']}]
    - [settle, {seed: 1}]
    - [edit, {path: key.generated, value: {}}]
    - [settle, {seed: 2}]
    - [edit, {path: resources, value: [secrets, cronjobs.batch]}]
    - [settle, {seed: 3}]
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///a.sock'}}]
    - [settle, {seed: 5}]
    - [restore_etcd, {ago: 13}]
    - [settle, {seed: 4}]
  etcd is restored to before a group was decrypted, while that group is switched off:
    setup: {previous_keys: 0}
    steps:
    - [revoke, {key: $active}]
    - [move_to_a_kms, {name: b}]
    - [edit, {path: resources, value: ['*.batch']}]
    - [wait_for, {phase: Migrating, seed: 892}]
    - [edit, {path: key.plaintext, value: {}}]
    - [settle, {seed: 286}]
    - [switch_batch_group, {'on': false}]
    - [restore_etcd, {ago: 6}]
    - [settle, {seed: 622}]
  a keyring is restored from before its target, an earlier key, wrote again:
    setup: {kind: StatefulSet, key: kms, disabled: canary}
    steps:
    - [edit, {path: key.generated, value: {}}]
    - [settle, {seed: 509}]
    - [force_delete_pod, {number: 2, node_deleted: true, crowd: true}]
    - [rotate, {trigger: 97}]
    - [settle, {seed: 328}]
    - [move_to_a_kms, {name: a}]
    - [settle, {seed: 14}]
    - [lose_namespace, {ago: 4, restored: true}]
    - [run_on, {seed: 279}]
  a first contact waits for a guest whose only pod is stuck on an old template:
    setup: {kind: StatefulSet, resources: [secrets, cronjobs.batch], previous_keys: 0, escrow: true}
    steps:
    - [switch_delivery, {}]
    - [move_to_a_kms, {name: c}]
    - [wait, {ticks: 1, haste: 8, seed: 27}]
    - [refuse_the_copy, {by: rights}]
    - [wait, {ticks: 3, haste: 3, seed: 505}]
    - [restore, {ago: 9, ring: lost, configs: kept, workload: old, applied: true}]
    - [edit, {path: resources, value: [widgets.example.com, '*.']}]
    - [settle, {seed: 569}]
  a config Secret from before a release comes back, with a KMS key whose plugin is gone:
    setup: {key: kms}
    steps:
    - [decrypt_and_release, {}]
    - [release, {delete_keyring: true}]
    - [settle, {seed: 626}]
    - [restore, {ago: 9, ring: kept, configs: old, workload: kept, applied: true}]
    - [retire_unused_plugins, {}]
    - [settle, {seed: 847}]
  a pod that cannot read can no longer be asked, as the policy has the wrong port:
    setup: {previous_keys: 0}
    steps:
    - [edit, {path: paused, value: true}]
    - [restore_etcd, {ago: 4}]
    - [wait, {ticks: 3, haste: 3, seed: 795}]
    - [edit, {path: apiServer.port, value: 4}]
    - [settle, {seed: 288}]
  attestation is turned off while a pod cannot read, and then the KMS is mended:
    setup: {key: kms}
    steps:
    - [deny_decrypt, {key: a}]
    - [restart_workload, {}]
    - [wait, {ticks: 14, haste: 3, seed: 795}]
    - [edit, {path: apiServer.attestation, value: Disabled}]
    - [settle, {seed: 288}]
  a StatefulSet's pod has our revision's annotation, and waits for another Secret:
    setup: {reloads: true, kind: StatefulSet, key: kms, resources: [secrets, cronjobs.batch]}
    steps:
    - [switch_delivery, {}]
    - [edit, {path: key.plaintext, value: {}}]
    - [settle, {seed: 653}]
    - [switch_delivery, {}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 575}]
    - [switch_delivery, {}]
    - [edit, {path: previousKeysLimit, value: 0}]
    - [settle, {seed: 400}]
    - [restore_a_missing_secret, {ago: 2, number: 1}]
    - [settle, {seed: 108}]
    - [decrypt_and_release, {}]
    - [wait_for, {phase: Idle, seed: 977}]
    - [edit, {path: resources, value: null}]
    - [wait_for, {phase: Retiring, seed: 106}]
    - [restore, {ago: 9, ring: old, configs: lost, workload: old, applied: true}]
    - [settle, {seed: 983}]
  an old config comes back in which a KMS name of a new keyring reaches another key:
    setup: {}
    steps:
    - [edit, {path: key.kms, value: {name: kms-a, endpoint: 'unix:///b.sock', timeout: 3s}}]
    - [settle, {seed: 164}]
    - [switch_delivery, {}]
    - [run_on, {seed: 804}]
    - [switch_delivery, {}]
    - [move_to_a_kms, {name: b}]
    - [run_on, {seed: 978}]
    - [revoke, {key: $active}]
    - [release, {delete_keyring: true}]
    - [settle, {seed: 93}]
    - [move_to_a_kms, {name: a}]
    - [run_on, {seed: 551}]
    - [reinstall, {}]
    - [settle, {seed: 630}]
  a restore needs only a local key, and the plugin of the KMS key before it is gone:
    setup: {kind: HostedControlPlane, key: kms}
    steps:
    - [edit, {path: key.generated.cipher, value: secretbox}]
    - [wait, {ticks: 5, haste: 8, seed: 42}]
    - [move_to_a_kms, {name: b}]
    - [settle, {seed: 794}]
    - [restore_etcd, {ago: 6}]
    - [retire_unused_plugins, {}]
    - [settle, {seed: 132}]
  a config encrypts Secrets while no keyring exists, and is gone before one does:
    setup: {reloads: true, resources: [secrets, configmaps, widgets.example.com], previous_keys: 0, encrypted: true}
    steps:
    - [edit, {path: resources, value: ['*.example.com']}]
    - [release, {delete_keyring: true}]
    - [settle, {seed: 219}]
    - [restore, {ago: 1000, ring: old, configs: old, workload: kept, applied: true}]
    - [wait_for, {phase: Migrating, seed: 631}]
    - [restore, {ago: 6, ring: old, configs: old, workload: old, applied: false}]
    - [settle, {seed: 769}]
  a group is switched off while the datastore is another guest's:
    setup: {resources: [secrets, cronjobs.batch]}
    steps:
    - [edit, {path: datastore.endpoints, value: ['http://etcd.two:2379']}]
    - [edit, {path: key.plaintext, value: {}}]
    - [switch_batch_group, {'on': false}]
    - [settle, {seed: 440}]
  an export gives a wildcard the KMS name that the restored keyring reads Secrets with:
    setup: {previous_keys: 0}
    steps:
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///c.sock'}}]
    - [wait_for, {phase: WritePromote, seed: 787}]
    - [edit, {path: key.generated, value: {}}]
    - [edit, {path: resources, value: ['*.batch']}]
    - [wait_for, {phase: WritePromote, seed: 214}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 709}]
    - [move_to_a_kms, {name: c}]
    - [wait_for, {phase: Retiring, seed: 312}]
    - [restore, {ago: 6, ring: old, configs: old, workload: old, applied: false}]
    - [settle, {seed: 618}]
  a group is off from before a release until after the next policy:
    setup: {resources: ['*.*'], previous_keys: 0}
    steps:
    - [switch_batch_group, {'on': false}]
    - [release, {delete_keyring: true}]
    - [run_on, {seed: 566}]
    - [create_policy, {}]
    - [run_on, {seed: 95}]
  etcd is restored under a revoked key while its group is off:
    setup: {datastore: true, escrow: true}
    steps:
    - [edit, {path: resources, value: [cronjobs.batch]}]
    - [run_on, {seed: 398}]
    - [revoke, {key: $active}]
    - [settle, {seed: 647}]
    - [switch_batch_group, {'on': false}]
    - [restore_etcd, {ago: 6}]
    - [run_on, {seed: 231}]
    - [settle, {seed: 1}]
  with no canary, etcd is restored under a retired key while its group is off:
    setup: {datastore: true, escrow: true, previous_keys: 0, resources: [cronjobs.batch], disabled: canary}
    steps:
    - [rotate, {trigger: 1}]
    - [settle, {seed: 1}]
    - [switch_batch_group, {'on': false}]
    - [restore_etcd, {ago: 6}]
    - [run_on, {seed: 1}]
    - [rotate, {trigger: 2}]
    - [run_on, {seed: 1}]
    - [settle, {seed: 1}]
  a revoked key comes back in an annotation, and one rotation follows another:
    setup: {previous_keys: 0}
    steps:
    - [switch_delivery, {}]
    - [run_on, {seed: 740}]
    - [revoke, {key: $active}]
    - [settle, {seed: 490}]
    - [restore, {ago: 3, ring: kept, configs: old, workload: kept, applied: true}]
    - [settle, {seed: 914}]
    - [rotate, {trigger: 68}]
    - [wait_for, {phase: Idle, seed: 657}]
    - [rotate, {trigger: 91}]
    - [wait, {ticks: 3, haste: 2, seed: 931}]
    - [restore, {ago: 9, ring: lost, configs: old, workload: kept, applied: false}]
    - [rotate, {trigger: 25}]
    - [settle, {seed: 418}]
  etcd is restored to plaintext while its group is off:
    setup: {previous_keys: 0, datastore: true}
    steps:
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///a2.sock', timeout: 5s}}]
    - [edit, {path: resources, value: [cronjobs.batch]}]
    - [settle, {seed: 885}]
    - [revoke, {key: $active}]
    - [switch_batch_group, {'on': false}]
    - [restore_etcd, {ago: 1000}]
    - [run_on, {seed: 393}]
    - [wait_for, {phase: WritePromote, seed: 247}]
  before 1.34, a reloading pod cannot read its CRDs, which its config leaves out:
    setup: {resources: ['*.*'], previous_keys: 0, minor: 33, encrypted: true}
    steps:
    - [switch_delivery, {}]
    - [edit, {path: key.kms, value: {name: kms-b, endpoint: 'unix:///a.sock'}}]
    - [run_on, {seed: 959}]
    - [edit, {path: resources, value: [secrets]}]
    - [run_on, {seed: 127}]
    - [restore_etcd, {ago: 6}]
    - [settle, {seed: 282}]
  escrow becomes Required in the very reconcile that gives birth:
    setup: {reloads: true, managed: false, newborn: true, escrow: true}
    steps:
    - [interrupt, {after: 7, by: [edit, {path: escrow.mode, value: Required}], haste: 2}]
    - [wait_for, {phase: Migrating, seed: 130}]
  a KMS name is given to another key and revoked, and etcd is restored under the first:
    setup: {former_key: kms, previous_keys: 0, escrow: true}
    steps:
    - [recover_from_a_snapshot, {ago: 3}]
    - [settle, {seed: 488}]
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///a2.sock'}}]
    - [settle, {seed: 351}]
    - [restore_etcd, {ago: 1000}]
    - [revoke, {key: $active}]
    - [settle, {seed: 455}]
  a workload is reverted to a config from before a release, beside a ghost:
    setup: {previous_keys: 0}
    steps:
    - [rotate, {trigger: 24}]
    - [release, {delete_keyring: true}]
    - [settle, {seed: 681}]
    - [force_delete_pod, {number: 1, node_deleted: true, crowd: true}]
    - [restore_a_missing_secret, {ago: 9, number: 2}]
    - [revert, {ago: 5}]
    - [wait_for, {phase: Migrating, seed: 397}]
  an export is imported whose target was not yet sealed:
    setup: {kind: StatefulSet, key: kms, resources: ['*.*'], previous_keys: 0, escrow: true}
    steps:
    - [edit, {path: revokedKeys, value: [$active]}]
    - [revert, {ago: 8}]
    - [settle, {seed: 881}]
    - [recover_from_a_snapshot, {ago: 9}]
    - [wait, {ticks: 3, haste: 8, seed: 935}]
    - [restore, {ago: 1000, ring: lost, configs: lost, workload: lost, applied: true}]
    - [settle, {seed: 935}]
  a keyring and its workload go back to before a wildcard was narrowed, beside a later config:
    setup: {kind: StatefulSet, former_key: kms, resources: ['*.*']}
    steps:
    - [edit, {path: resources, value: [configmaps]}]
    - [settle, {seed: 490}]
    - [edit, {path: resources, value: [cronjobs.batch, configmaps]}]
    - [run_on, {seed: 653}]
    - [restore, {ago: 9, ring: old, configs: added, workload: old, applied: false}]
    - [settle, {seed: 937}]
  the same, while a second replica works on the later config:
    setup: {kind: StatefulSet, replicas: 2, former_key: kms, resources: ['*.*']}
    steps:
    - [edit, {path: resources, value: [configmaps]}]
    - [settle, {seed: 490}]
    - [edit, {path: resources, value: [cronjobs.batch, configmaps]}]
    - [run_on, {seed: 653}]
    - [restore, {ago: 9, ring: old, configs: added, workload: old, applied: false}]
    - [settle, {seed: 937}]
  the same, and the config that was put back writes with the KMS key:
    setup: {kind: StatefulSet, replicas: 2, resources: ['*.*']}
    steps:
    - [move_to_a_kms, {name: c}]
    - [wait_for, {phase: Migrating, seed: 900}]
    - [edit, {path: resources, value: [configmaps]}]
    - [settle, {seed: 490}]
    - [edit, {path: resources, value: [cronjobs.batch, configmaps]}]
    - [run_on, {seed: 653}]
    - [restore, {ago: 9, ring: old, configs: added, workload: old, applied: false}]
    - [settle, {seed: 937}]
  a lost keyring is rebuilt from a config that the wanted resources cannot be reached from:
    setup: {kind: StatefulSet, replicas: 1, reloads: true, former_key: kms, key: kms, resources: ['*.*'], previous_keys: 0}
    steps:
    - [edit, {path: resources, value: [secrets, '*.batch']}]
    - [run_on, {seed: 186}]
    - [edit, {path: resources, value: [cronjobs.batch, configmaps]}]
    - [settle, {seed: 693}]
    - [edit, {path: resources, value: [cronjobs.batch, configmaps]}]
    - [run_on, {seed: 242}]
    - [restore, {ago: 9, ring: lost, configs: old, workload: kept, applied: false}]
    - [settle, {seed: 882}]
  a restored keyring that cannot ask its pods tries the key that the data is under, and gives it up:
    setup: {reloads: true, escrow: true}
    steps:
    - [recover_from_a_snapshot, {ago: 1}]
    - [settle, {seed: 925}]
    - [move_to_a_kms, {name: b}]
    - [wait_for, {phase: Retiring, seed: 38}]
    - [restore, {ago: 1000, ring: old, configs: old, workload: old, applied: false}]
    - [edit, {path: apiServer.port, value: 2}]
    - [wait_for, {phase: WritePromote, seed: 157}]
    - [move_to_a_kms, {name: a}]
    - [wait_for, {phase: Retiring, seed: 610}]
  one Secret gives two keys, the keyring is lost, and the second is revoked:
    setup: {resources: ['*.*']}
    steps:
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///c.sock'}}]
    - [wait_for, {phase: Retiring, seed: 482}]
    - [edit, {path: resources, value: [widgets.example.com]}]
    - [settle, {seed: 519}]
    - [edit, {path: escrow.recipients, value: [age1$other, age1$default]}]
    - [edit, {path: key.secretRef, value: {name: key-1}}]
    - [settle, {seed: 241}]
    - [edit, {path: escrow.recipients, value: null}]
    - [edit, {path: key.secretRef, value: {name: key-1, dataKey: key, cipher: aescbc}}]
    - [run_on, {seed: 383}]
    - [revoke, {key: $active}]
    - [restore, {ago: 2, ring: lost, configs: kept, workload: kept, applied: true}]
    - [settle, {seed: 862}]
  plugins are retired while the workload is uninstalled:
    setup: {key: kms}
    steps:
    - [move_to_a_kms, {name: c}]
    - [settle, {seed: 626}]
    - [uninstall, {}]
    - [lag, {haste: 8, seed: 203}]
    - [retire_unused_plugins, {}]
    - [settle, {seed: 349}]
  a tenant has the copy name another guest, and keeps it from being repaired:
    setup: {escrow: true}
    steps:
    - [alter_the_copy, {how: name another guest, number: 2}]
    - [refuse_the_copy, {by: admission}]
    - [rotate, {trigger: 46}]
    - [wait, {ticks: 3, haste: 3, seed: 996}]
    - [recover_from_a_snapshot, {ago: 1}]
    - [settle, {seed: 1}]
  a plugin is retired while a HostedControlPlane is paused in Retiring:
    setup: {kind: HostedControlPlane}
    steps:
    - [rotate, {trigger: 46}]
    - [wait_for, {phase: Retiring, seed: 797}]
    - [rotate, {trigger: 64}]
    - [wait_for, {phase: Retiring, seed: 482}]
    - [edit, {path: paused, value: true}]
    - [wait_for, {phase: Migrating, seed: 931}]
    - [retire_unused_plugins, {}]
    - [restore, {ago: 2, ring: kept, configs: kept, workload: lost, applied: false}]
    - [settle, {seed: 981}]
  a plugin is led to another key while its name is moving to another socket:
    setup: {key: kms, neighbour: true}
    steps:
    - [edit, {path: key.kms.endpoint, value: 'unix:///a2.sock'}]
    - [point_plugin_at_another_key, {key: a}]
    - [run_on, {seed: 45}]
  a hosted plane is asked for another key while the old one is retired:
    setup: {kind: HostedControlPlane, disabled: canary}
    steps:
    - [pause_until, {minutes: 5}]
    - [change_hosted_keys, {active: c, backup: key-2}]
    - [wait, {ticks: 16, haste: 8, seed: 929}]
    - [decrypt_and_release, {}]
    - [wait_for, {phase: Retiring, seed: 891}]
    - [pause_until, {minutes: 5}]
    - [settle, {seed: 904}]
  a revoked KMS key that had nothing to encrypt is asked for under another name:
    setup: {managed: false}
    steps:
    - [edit, {path: resources, value: [gadgets.example.com]}]
    - [move_to_a_kms, {name: a}]
    - [settle, {seed: 360}]
    - [edit, {path: revokedKeys, value: [$active]}]
    - [edit, {path: key.kms.name, value: kms-b}]
    - [settle, {seed: 835}]
  a released workload is reverted twice, and the key that wrote in between is in neither config:
    setup: {reloads: true, replicas: 2, previous_keys: 0, encrypted: true}
    steps:
    - [decrypt_and_release, {}]
    - [wait_for, {phase: Migrating, seed: 176}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 674}]
    - [revert, {ago: 1000}]
    - [wait_for, {phase: Retiring, seed: 314}]
    - [revert, {ago: 5}]
    - [settle, {seed: 546}]
  before 1.34, an old config with a KMS key is restored under a hosted pod that has no sidecar for it:
    setup: {kind: HostedControlPlane, key: kms, minor: 33, encrypted: true}
    steps:
    - [rotate, {trigger: 80}]
    - [run_on, {seed: 524}]
    - [reinstall, {}]
    - [settle, {seed: 187}]
    - [retire_unused_plugins, {}]
    - [restore, {ago: 3, ring: kept, configs: old, workload: kept, applied: true}]
    - [settle, {seed: 428}]
  a rebuilt keyring seals its key before it has noted its guest:
    setup: {previous_keys: 0, disabled: attestation, escrow: true}
    steps:
    - [edit, {path: resources, value: ['*.example.com']}]
    - [run_on, {seed: 226}]
    - [edit, {path: key.kms, value: {name: kms-b, endpoint: 'unix:///nothing.sock', timeout: 5s, volumes: [{name: one}, {name: two}], volumeMounts: [{name: two, mountPath: /one/two}]}}]
    - [wait, {ticks: 1, haste: 2, seed: 499}]
    - [recover_from_a_snapshot, {ago: 2}]
    - [restore, {ago: 9, ring: lost, configs: old, workload: kept, applied: false}]
    - [move_to_a_kms, {name: b}]
    - [settle, {seed: 561}]
  a revert is undone between two reconciles, and attestation is switched off before the next:
    setup: {reloads: true, encrypted: true, neighbour: true}
    steps:
    - [edit, {path: resources, value: ['*.example.com']}]
    - [settle, {seed: 586}]
    - [switch_delivery, {}]
    - [lose_namespace, {ago: 2, restored: false}]
    - [settle, {seed: 712}]
    - [revert, {ago: 1000}]
    - [lag, {haste: 8, seed: 778}]
    - [undo_revert, {}]
    - [edit, {path: apiServer.attestation, value: Disabled}]
    - [settle, {seed: 916}]
  before 1.34, a StatefulSet's pod that does not mount the reloaded Secret is not taken to lack a key:
    setup: {minor: 33, kind: StatefulSet}
    steps:
    - [switch_delivery, {}]
    - [settle, {seed: 1}]
    - [restore, {ago: 1000, ring: kept, configs: kept, workload: old, applied: true}]
    - [settle, {seed: 642}]
  an old keyring adopts an alias of a KMS key whose sidecars have changed since:
    setup: {key: secretRef, encrypted: true, escrow: true}
    steps:
    - [edit, {path: key.kms, value: {name: kms-a, endpoint: 'unix:///nothing.sock', sidecars: [{name: one, image: two}, {name: two, image: one}], volumeMounts: [{name: two, mountPath: /one/two}]}}]
    - [settle, {seed: 302}]
    - [import_export, {ago: 6, tenant: 0}]
    - [settle, {seed: 907}]
    - [back_up, {}]
    - [recover_from_a_snapshot, {ago: 4}]
    - [edit, {path: resources, value: [configmaps, cronjobs.batch, '*.batch']}]
    - [settle, {seed: 875}]
    - [move_to_a_kms, {name: a}]
    - [run_on, {seed: 702}]
    - [restore, {ago: 1000, ring: old, configs: kept, workload: old, applied: true}]
    - [settle, {seed: 872}]
  a snapshot's only sealed key is damaged, and nothing needs it:
    setup: {escrow: true}
    steps:
    - [decrypt_and_release, {}]
    - [settle, {seed: 826}]
    - [alter_the_copy, {how: garble a key, number: 0}]
    - [reinstall, {}]
    - [settle, {seed: 663}]
    - [recover_from_a_snapshot, {ago: 2}]
  a retired KMS name is led to another key just as a revert lets it write again:
    setup: {reloads: true, replicas: 2, previous_keys: 0, minor: 33}
    steps:
    - [edit, {path: escrow.recipients, value: [age1$default]}]
    - [settle, {seed: 879}]
    - [switch_delivery, {}]
    - [move_to_a_kms, {name: c}]
    - [settle, {seed: 981}]
    - [switch_delivery, {}]
    - [move_to_a_kms, {name: a}]
    - [settle, {seed: 768}]
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///b.sock'}}]
    - [revert, {ago: 5}]
    - [run_on, {seed: 435}]
    - [settle, {seed: 746}]
  before 1.34, under a wildcard for everything, and with no copy, the counts show plaintext:
    setup: {disabled: canary, minor: 33, neighbour: true}
    steps:
    - [wait, {ticks: 5, haste: 2, seed: 802}]
    - [wait, {ticks: 2, haste: 1, seed: 85}]
    - [edit, {path: resources, value: ['*.*']}]
    - [settle, {seed: 929}]
    - [restore_etcd, {ago: 6}]
    - [run_on, {seed: 68}]
  with no canary, etcd is restored while a clone keeps a rotation's gate shut:
    setup: {key: secretRef, disabled: canary}
    steps:
    - [clone, {}]
    - [restore_etcd, {ago: 1000}]
    - [edit_clone, {}]
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///c.sock'}}]
    - [run_on, {seed: 262}]
  a revoked key comes back in kubectl's copy of the order for static pods:
    setup: {kind: StaticPod, former_key: generated}
    steps:
    - [restore, {ago: 1, ring: old, configs: old, workload: kept, applied: true}]
    - [revoke, {key: $previous}]
    - [settle, {seed: 112}]
    - [restore, {ago: 1, ring: kept, configs: old, workload: old, applied: false}]
    - [wait, {ticks: 16, haste: 3, seed: 813}]
  an old keyring with no config does not know that its key went on to write other resources:
    setup: {previous_keys: 0}
    steps:
    - [edit, {path: resources, value: ['*.*', '*.example.com']}]
    - [settle, {seed: 940}]
    - [restore, {ago: 9, ring: old, configs: lost, workload: kept, applied: true}]
    - [run_on, {seed: 608}]
    - [delete_pod, {number: 0}]
    - [run_on, {seed: 638}]
    - [settle, {seed: 1}]
  before 1.34, our reads of an emptied copy are no stray plaintext:
    setup: {resources: ['*.*'], minor: 33, escrow: true}
    steps:
    - [edit, {path: escrow.mode, value: Disabled}]
    - [revoke, {key: $active}]
    - [settle, {seed: 62}]
  a restored keyring's retired plugin has the socket of a newer key:
    setup: {kind: StatefulSet, previous_keys: 0}
    steps:
    - [edit, {path: key.kms, value: {name: kms-b, endpoint: 'unix:///a.sock'}}]
    - [edit, {path: key.kms.sidecars, value: [{name: two, image: two}, {name: one, image: two}]}]
    - [wait_for, {phase: Migrating, seed: 532}]
    - [move_to_a_kms, {name: c}]
    - [settle, {seed: 843}]
    - [move_to_a_kms, {name: a}]
    - [wait, {ticks: 1, haste: 2, seed: 16}]
    - [restore, {ago: 4, ring: old, configs: kept, workload: old, applied: false}]
    - [settle, {seed: 744}]
  a promotion that is half taken back and then interrupted leaves the key that writes active:
    setup: {reloads: true}
    steps:
    - [edit, {path: rotation.holdBefore, value: [Retiring]}]
    - [edit, {path: resources, value: [cronjobs.batch]}]
    - [run_on, {seed: 229}]
    - [restore, {ago: 1000, ring: old, configs: added, workload: kept, applied: true}]
    - [wait, {ticks: 2, haste: 8, seed: 933}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 481}]
    - [edit, {path: key.plaintext, value: {}}]
    - [restore, {ago: 6, ring: old, configs: kept, workload: old, applied: true}]
    - [restore, {ago: 1000, ring: kept, configs: old, workload: lost, applied: false}]
    - [settle, {seed: 203}]
  a takeover that has to wait says so if a pod lacks a key:
    setup: {reloads: true, encrypted: true}
    steps:
    - [edit, {path: resources, value: ['*.example.com', '*.', gadgets.example.com]}]
    - [settle, {seed: 640}]
    - [release, {delete_keyring: true}]
    - [wait_for, {phase: Migrating, seed: 178}]
    - [revert, {ago: 1000}]
    - [settle, {seed: 676}]
  a copy whose only key is for another guest is no snapshot to recover from:
    setup: {escrow: true}
    steps:
    - [decrypt_and_release, {}]
    - [settle, {seed: 668}]
    - [restore, {ago: 1000, ring: lost, configs: lost, workload: old, applied: false}]
    - [stop_serving_the_copy, {}]
    - [alter_the_copy, {how: name another guest, number: 2}]
    - [settle, {seed: 650}]
    - [recover_from_a_snapshot, {ago: 0}]
  a hosted clone names a key that was overwritten before it was made:
    setup: {kind: HostedControlPlane}
    steps:
    - [change_own_key, {number: 0}]
    - [clone, {}]
    - [wait_for, {phase: WritePromote, seed: 738}]
  a keyring that is copied just after an import knows that it has moved:
    setup: {kind: StatefulSet, disabled: canary}
    steps:
    - [import_export, {ago: 2, tenant: 0}]
    - [clone, {}]
    - [edit_clone, {}]
    - [run_on, {seed: 869}]
  a restored keyring whose key was being given another resource may have written that:
    setup: {previous_keys: 0, disabled: canary, datastore: true}
    steps:
    - [edit, {path: resources, value: [widgets.example.com]}]
    - [settle, {seed: 482}]
    - [decrypt_and_release, {}]
    - [wait_for, {phase: WritePromote, seed: 626}]
    - [restore, {ago: 6, ring: old, configs: old, workload: kept, applied: true}]
    - [settle, {seed: 201}]
  a repair and then a rotation each wait for a window:
    setup: {reloads: true, former_key: kms, resources: ['*.*']}
    steps:
    - [edit, {path: resources, value: [widgets.example.com]}]
    - [edit, {path: rotation.window, value: {schedule: '0,30 * * * *', duration: 5m}}]
    - [settle, {seed: 440}]
    - [edit, {path: rotation.hooks, value: [{before: Retiring, cronJob: missing}, {before: ReadOnlyDeploy, cronJob: backup}, {before: WritePromote, cronJob: backup}]}]
    - [edit, {path: resources, value: [secrets]}]
    - [settle, {seed: 759}]
    - [import_export, {ago: 1, tenant: 0}]
    - [decrypt_and_release, {}]
    - [settle, {seed: 179}]
    - [edit, {path: key.kms, value: {name: kms-b, endpoint: 'unix:///a.sock'}}]
    - [run_on, {seed: 984}]
    - [edit, {path: resources, value: ['*.example.com', widgets.example.com]}]
    - [settle, {seed: 7}]
    - [delete_pod, {number: 1}]
    - [run_on, {seed: 71}]
    - [settle, {seed: 816}]
    - [lose_namespace, {ago: 1, restored: false}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 620}]
    - [lose_namespace, {ago: 6, restored: true}]
    - [wait_for, {phase: Retiring, seed: 660}]
    - [lose_namespace, {ago: 2, restored: true}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 665}]
    - [wait_for, {phase: Idle, seed: 773}]
    - [run_on, {seed: 280}]
    - [settle, {seed: 371}]
  a policy that is made anew is checked before it is Ready:
    setup: {}
    steps:
    - [restore_etcd, {ago: 6}]
    - [delete_policy, {}]
    - [create_policy, {}]
    - [run_on, {seed: 514}]
    - [delete_policy, {}]
    - [settle, {seed: 626}]
  in Reload, a pod may still run a config of Rollout's:
    setup: {resources: ['*.*']}
    steps:
    - [move_to_a_kms, {name: b}]
    - [settle, {seed: 994}]
    - [revoke, {key: $previous}]
    - [edit, {path: rotation.hooks, value: [{before: ReadOnlyDeploy, cronJob: missing}, {before: Retiring, cronJob: backup}]}]
    - [edit, {path: resources, value: [configmaps]}]
    - [settle, {seed: 193}]
    - [rotate, {trigger: 30}]
    - [settle, {seed: 203}]
    - [switch_delivery, {}]
    - [restore, {ago: 6, ring: kept, configs: old, workload: old, applied: true}]
    - [wait_for, {phase: WritePromote, seed: 972}]
    - [settle, {seed: 107}]
  a restored keyring gives way to the config that a release handed over:
    setup: {encrypted: true}
    steps:
    - [decrypt_and_release, {}]
    - [wait, {ticks: 3, haste: 8, seed: 897}]
    - [wait, {ticks: 16, haste: 1, seed: 796}]
    - [restore, {ago: 9, ring: old, configs: old, workload: kept, applied: false}]
    - [run_on, {seed: 378}]
  a person takes out the only config that knew where a KMS name led:
    setup: {reloads: true, key: kms}
    steps:
    - [point_plugin_at_another_key, {key: a}]
    - [settle, {seed: 274}]
    - [switch_delivery, {}]
    - [edit, {path: key.plaintext, value: {}}]
    - [wait, {ticks: 16, haste: 2, seed: 99}]
    - [edit, {path: key.secretRef, value: {name: key-1, dataKey: key}}]
    - [run_on, {seed: 749}]
    - [edit, {path: key.kms, value: {name: kms-a, endpoint: 'unix:///a2.sock'}}]
    - [release, {delete_keyring: true}]
    - [settle, {seed: 13}]
    - [reinstall, {}]
    - [lag, {haste: 8, seed: 615}]
    - [run_on, {seed: 616}]
    - [settle, {seed: 910}]
  a restored keyring does not give up plaintext as never having written:
    setup: {previous_keys: 0, disabled: canary}
    steps:
    - [restore_a_missing_secret, {ago: 4, number: 1}]
    - [run_on, {seed: 464}]
    - [restore, {ago: 1000, ring: lost, configs: old, workload: kept, applied: false}]
    - [restore_a_missing_secret, {ago: 4, number: 1}]
    - [edit, {path: resources, value: [configmaps]}]
    - [wait, {ticks: 16, haste: 3, seed: 772}]
    - [lose_namespace, {ago: 4, restored: true}]
    - [edit, {path: resources, value: null}]
    - [wait_for, {phase: Idle, seed: 263}]
  a rebuilt keyring does not give up plaintext that a restore of etcd has brought back:
    setup: {kind: StaticPod, previous_keys: 0}
    steps:
    - [restore, {ago: 1000, ring: old, configs: lost, workload: lost, applied: false}]
    - [edit, {path: rotation.holdBefore, value: [WritePromote]}]
    - [edit, {path: key.plaintext, value: {}}]
    - [restore_etcd, {ago: 1000}]
    - [run_on, {seed: 225}]
    - [edit, {path: key.secretRef, value: {name: key-1}}]
    - [run_on, {seed: 158}]
  a HostedControlPlane takes its own export that names no guest:
    setup: {kind: HostedControlPlane, encrypted: true}
    steps:
    - [restore_a_missing_secret, {ago: 2, number: 0}]
    - [wait, {ticks: 16, haste: 3, seed: 137}]
    - [lose_namespace, {ago: 1000, restored: true}]
    - [rotate, {trigger: 64}]
    - [restore_a_missing_secret, {ago: 6, number: 1}]
    - [wait, {ticks: 2, haste: 8, seed: 841}]
    - [lose_namespace, {ago: 4, restored: false}]
    - [settle, {seed: 82}]
  after a revert, a KMS target that never wrote can still be led to another key:
    setup: {}
    steps:
    - [move_to_a_kms, {name: b}]
    - [settle, {seed: 468}]
    - [revoke, {key: $active}]
    - [edit, {path: key.kms, value: {name: kms-c, endpoint: 'unix:///b.sock'}}]
    - [run_on, {seed: 156}]
    - [revert, {ago: 3}]
    - [move_to_a_kms, {name: c}]
    - [settle, {seed: 10}]
  a restored keyring keeps the alias that it had been widened to:
    setup: {key: kms, escrow: true}
    steps:
    - [edit, {path: resources, value: ['*.*']}]
    - [settle, {seed: 40}]
    - [revoke, {key: $active}]
    - [restore, {ago: 4, ring: old, configs: old, workload: old, applied: false}]
    - [run_on, {seed: 134}]
  an export from before any gate opened promotes nothing:
    setup: {key: kms, disabled: attestation, managed: false, newborn: true, escrow: true}
    steps:
    - [wait, {ticks: 1, haste: 1, seed: 74}]
    - [restore, {ago: 1000, ring: old, configs: kept, workload: kept, applied: false}]
    - [wait, {ticks: 1, haste: 8, seed: 180}]
    - [restore, {ago: 4, ring: lost, configs: old, workload: kept, applied: true}]
    - [settle, {seed: 819}]
  after a release that deleted the keyring, a reinstalled workload gets its key from an export:
    setup: {disabled: canary}
    steps:
    - [edit, {path: resources, value: ['*.example.com']}]
    - [settle, {seed: 131}]
    - [edit, {path: resources, value: null}]
    - [release, {delete_keyring: true}]
    - [wait, {ticks: 5, haste: 2, seed: 692}]
    - [reinstall, {}]
    - [settle, {seed: 265}]
  a key that is promoted is no longer leaving:
    setup: {kind: HostedControlPlane, disabled: canary}
    steps:
    - [rotate, {trigger: 51}]
    - [run_on, {seed: 613}]
    - [move_to_a_kms, {name: c}]
    - [wait_for, {phase: Retiring, seed: 393}]
    - [move_to_a_kms, {name: b}]
    - [wait_for, {phase: WritePromote, seed: 214}]
    - [restore, {ago: 6, ring: old, configs: kept, workload: old, applied: false}]
    - [wait_for, {phase: Idle, seed: 789}]
    - [wait_for, {phase: Migrating, seed: 787}]
    - [move_to_a_kms, {name: c}]
    - [restore, {ago: 9, ring: old, configs: added, workload: kept, applied: true}]
    - [wait_for, {phase: Retiring, seed: 806}]
  a key that a reinstall brings does not write for us while a ghost lacks it:
    setup: {encrypted: true}
    steps:
    - [decrypt_and_release, {}]
    - [release, {delete_keyring: true}]
    - [settle, {seed: 31}]
    - [force_delete_pod, {number: 0, node_deleted: true, crowd: false}]
    - [reinstall, {}]
    - [run_on, {seed: 378}]
  an earlier key that cannot be put back is named as the cause:
    setup: {previous_keys: 0}
    steps:
    - [move_to_a_kms, {name: b}]
    - [wait_for, {phase: Migrating, seed: 565}]
    - [move_to_a_kms, {name: a}]
    - [settle, {seed: 191}]
    - [edit, {path: previousKeysLimit, value: 3}]
    - [edit, {path: key.kms, value: {name: kms-b, endpoint: 'unix:///a.sock', sidecars: [{name: two, image: two}, {name: one, image: one}]}}]
    - [settle, {seed: 212}]
  a restored target is kept at a change of mind while no pod gives its counts:
    setup: {previous_keys: 0}
    steps:
    - [connect_guest, {reachable: false}]
    - [move_to_a_kms, {name: a}]
    - [wait_for, {phase: Migrating, seed: 785}]
    - [restore, {ago: 9, ring: lost, configs: kept, workload: kept, applied: true}]
    - [wait_for, {phase: Migrating, seed: 381}]
    - [restore, {ago: 6, ring: old, configs: old, workload: old, applied: true}]
    - [wait_for, {phase: Idle, seed: 32}]
  stale reads withdraw swept while a paused pod cannot tell its config:
    setup: {reloads: true, former_key: generated, minor: 33}
    steps:
    - [revoke, {key: $previous}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 946}]
    - [move_to_a_kms, {name: c}]
    - [wait_for, {phase: Retiring, seed: 62}]
    - [restore, {ago: 3, ring: kept, configs: old, workload: kept, applied: true}]
    - [move_to_a_kms, {name: b}]
    - [edit, {path: paused, value: true}]
    - [wait_for, {phase: Migrating, seed: 460}]
    - [restore, {ago: 2, ring: kept, configs: old, workload: old, applied: true}]
    - [wait_for, {phase: Retiring, seed: 638}]
    - [wait_for, {phase: WritePromote, seed: 751}]
  a local key can be imported into resources that share one list:
    setup: {resources: [secrets, configmaps, widgets.example.com]}
    steps:
    - [move_to_a_kms, {name: b}]
    - [settle, {seed: 585}]
    - [revoke, {key: $active}]
    - [move_to_a_kms, {name: a}]
    - [run_on, {seed: 306}]
    - [edit, {path: key.plaintext, value: {}}]
    - [edit, {path: resources, value: [secrets, '*.example.com']}]
    - [run_on, {seed: 382}]
    - [restore, {ago: 6, ring: lost, configs: lost, workload: lost, applied: true}]
    - [settle, {seed: 331}]
    - [move_to_a_kms, {name: c}]
    - [run_on, {seed: 194}]
    - [move_to_a_kms, {name: b}]
    - [settle, {seed: 707}]
    - [revoke, {key: $active}]
    - [wait_for, {phase: Idle, seed: 428}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 323}]
    - [restore, {ago: 1000, ring: old, configs: lost, workload: kept, applied: true}]
    - [wait_for, {phase: Retiring, seed: 825}]
    - [back_up, {}]
    - [restore_etcd, {ago: 9}]
    - [settle, {seed: 406}]
  a snapshot does not keep the promise for a group that was off before the keyring:
    setup: {resources: ['*.*'], disabled: canary, escrow: true}
    steps:
    - [release, {delete_keyring: true}]
    - [settle, {seed: 309}]
    - [rotate, {trigger: 98}]
    - [settle, {seed: 310}]
    - [recover_from_a_snapshot, {ago: 9}]
    - [switch_batch_group, {'on': false}]
    - [wait_for, {phase: Idle, seed: 591}]
    - [rotate, {trigger: 90}]
    - [run_on, {seed: 830}]
    - [settle, {seed: 526}]
    - [recover_from_a_snapshot, {ago: 4}]
    - [settle, {seed: 170}]
  revokedKeys is withdrawn while a pod is on a config that cannot be seen:
    setup: {kind: StaticPod, minor: 33, encrypted: true}
    steps:
    - [edit, {path: revokedKeys, value: [$active, $retired]}]
    - [decrypt_and_release, {}]
    - [settle, {seed: 272}]
    - [run_agent, {number: 1, running: false}]
    - [revert_host_file, {number: 1, ago: 1000}]
    - [wait, {ticks: 16, haste: 2, seed: 209}]
undone:
  unready_pods_are_asked_in_any_phase:
    breaks: repaired
    setup: {previous_keys: 0, disabled: attestation}
    steps:
    - [edit, {path: key.secretRef, value: {name: key-1}}]
    - [restore_etcd, {ago: 1000}]
    - [settle, {seed: 49}]
  a_list_that_fails_does_not_pass:
    breaks: repaired
    setup: {previous_keys: 0, minor: 37}
    steps:
    - [restore_etcd, {ago: 1000}]
    - [settle, {seed: 49}]
  a_verdict_is_withdrawn:
    breaks: repaired
    setup: {}
    steps:
    - [lose_namespace, {ago: 1000, restored: true}]
    - [wait, {ticks: 3, haste: 2, seed: 61}]
    - [settle, {seed: 260}]
  new_kms_settings_are_tried:
    breaks: readable
    setup: {key: kms}
    steps:
    - [edit, {path: key.kms, value: {name: kms-a, endpoint: 'unix:///nothing.sock'}}]
    - [wait, {ticks: 16, haste: 3, seed: 723}]
  a_new_key_id_is_tried:
    breaks: readable
    setup: {}
    steps:
    - [move_to_a_kms, {name: a}]
    - [wait_for, {phase: Idle, seed: 609}]
    - [rotate_kms_key, {key: a, fails: Decrypt}]
    - [wait_for, {phase: WritePromote, seed: 469}]
  a_refused_config_is_taken_back:
    breaks: converges
    setup: {kind: StaticPod}
    steps:
    - [edit, {path: key.kms, value: {name: kms-a, endpoint: 'unix:///nothing.sock'}}]
    - [settle, {seed: 524}]
  equal_key_ids_are_compared:
    breaks: converges
    setup: {reloads: true, replicas: 2, like_vault: true}
    steps:
    - [move_to_a_kms, {name: b}]
    - [wait, {ticks: 1, haste: 2, seed: 868}]
    - [wait_for, {phase: ReadOnlyDeploy, seed: 305}]
    - [edit, {path: revokedKeys, value: [$active]}]
    - [move_to_a_kms, {name: c}]
    - [settle, {seed: 216}]
  what_is_not_served_is_not_swept:
    breaks: readable
    setup: {resources: ['*.*']}
    steps:
    - [revoke, {key: $active}]
    - [switch_batch_group, {'on': false}]
    - [settle, {seed: 674}]
  a_foreign_export_is_refused:
    breaks: own keys
    setup: {previous_keys: 0, neighbour: true}
    steps:
    - [import_a_neighbours_export, {ago: 4}]
    - [settle, {seed: 603}]
  sidecars_outlive_their_apiserver:
    breaks: readable
    setup: {kind: HostedControlPlane, former_key: kms}
    steps: []
  a_retired_kms_key_stays_retired:
    breaks: converges
    setup: {former_key: kms, previous_keys: 0}
    steps:
    - [restore_a_missing_secret, {ago: 4, number: 2}]
    - [settle, {seed: 721}]
  a_revoked_key_leaves_every_copy:
    breaks: true revokedKeys
    setup: {}
    steps:
    - [switch_delivery, {}]
    - [run_on, {seed: 799}]
    - [edit, {path: revokedKeys, value: [no-such-key, $active]}]
    - [run_on, {seed: 136}]
    - [run_on, {seed: 808}]
  the_counts_are_read:
    breaks: true Ready
    setup: {disabled: canary}
    steps:
    - [restore_etcd, {ago: 2}]
    - [settle, {seed: 668}]
  no_vanished_pod_is_forgotten:
    breaks: readable
    setup: {kind: StatefulSet, managed: false}
    steps:
    - [force_delete_pod, {number: 0, node_deleted: true, crowd: true}]
    - [wait, {ticks: 5, haste: 8, seed: 180}]
  a_guest_has_one_owner:
    breaks: readable
    setup: {kind: StatefulSet}
    steps:
    - [clone, {}]
    - [edit_clone, {}]
    - [run_on, {seed: 406}]

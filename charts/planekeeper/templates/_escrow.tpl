{{/*
The controller's default recipients, one to a line. They are checked here and not in the schema, whose errors quote
the value, which may be a private key.
*/}}
{{- define "planekeeper.escrowRecipients" -}}
{{- /* An upgrade with --reuse-values from an older release has neither value. */}}
{{- $escrow := .Values.escrow | default dict }}
{{- $rotates := or (has "encryptionpolicy" .Values.controllers) (has "hostedcontrolplane" .Values.controllers) }}
{{- $keys := list }}
{{- range $index, $text := $escrow.recipients }}
{{- if regexMatch "(?i)AGE-SECRET-KEY-|PRIVATE KEY" $text }}
{{- fail (printf "escrow.recipients[%d] is a private key. Give the public one, and keep the private one out of every cluster." $index) }}
{{- end }}
{{- /* Without an SSH key's comment, in which the kubelet would expand $(NAME). */}}
{{- $pattern := `^(?:(age1[02-9ac-hj-np-z]{58})|(ssh-ed25519|ssh-rsa)( [A-Za-z0-9+/]{68,}=*)(?: .*)?)$` }}
{{- if not (regexMatch $pattern (trim $text)) }}
{{- fail (printf "escrow.recipients[%d] is not one public key: age1..., ssh-ed25519 ... or ssh-rsa ..." $index) }}
{{- end }}
{{- $keys = append $keys (regexReplaceAll $pattern (trim $text) "${1}${2}${3}") }}
{{- end }}
{{- if and $rotates (ne (toString $escrow.enabled) "false") }}
{{- if not $keys }}
{{- fail "Without escrow, no backup of etcd holds the keys that it needs. Run `planekeeper keyring keygen -f FILE`, keep FILE outside every cluster, and add --set 'escrow.recipients={age1...}' with the key that it prints. To go without, add --set escrow.enabled=false. See docs/escrow.md." }}
{{- end }}
{{- uniq $keys | join "\n" }}
{{- end }}
{{- end }}

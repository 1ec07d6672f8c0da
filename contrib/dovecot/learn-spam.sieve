# Runs when a user moves, copies or uploads a message. A message that enters Junk is learned as spam.
require ["copy", "environment", "ihave", "imapsieve", "variables", "vnd.dovecot.imapsieve", "vnd.dovecot.pipe"];

if environment :matches "imap.user" "*" { set "user" "${1}"; }
if environment :matches "imap.mailbox" "*" { set "to" "${1}"; }
if environment :matches "vnd.dovecot.mailbox-from" "*" { set "from" "${1}"; }
set "junk" "Junk";
if ihave "special-use" {
  if specialuse_exists "${to}" "\\Junk" { set "junk" "${to}"; }
}

if not string :is "${to}" "${junk}" {
  stop;
}
if environment :is "imap.cause" "APPEND" {
  pipe :copy "spool-correction" ["spam-append", "${user}"];
  stop;
}
if ihave "special-use" {
  if specialuse_exists "${from}" "\\Junk" { stop; }
}
pipe :copy "spool-correction" ["spam", "${user}"];

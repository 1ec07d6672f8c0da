# Runs at delivery, before the user's own rules, and files flagged mail into Junk.
require ["fileinto", "ihave", "mailbox"];

if header :is "X-Spam-Flag" "YES" {
  if ihave "special-use" { fileinto :specialuse "\\Junk" :create "Junk"; stop; }
  fileinto :create "Junk";
  stop;
}

# Runs at delivery after `milter-nb setup --write --unsure`, and files unsure mail into a folder of its own.
require ["fileinto", "mailbox"];

if header :matches "X-Spam-Status" "No, verdict=unsure*" {
  fileinto :create "Unsure";
  stop;
}

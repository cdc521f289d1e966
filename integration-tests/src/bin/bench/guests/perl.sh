#!/bin/sh
# An interpreter's heap, holding a search index, beside programs and libraries in the page cache.
find /usr/bin /usr/sbin /usr/share/perl/ -type f -exec cat {} + >/dev/null
mkfifo /tmp/indexed
perl -e '
chomp(my @words = <STDIN>);
my (@documents, %index);
for my $id (0 .. 150000) {
    my @title = map { $words[rand @words] } 1 .. 6;
    push @documents, {id => $id, title => "@title", words => \@title, score => int rand 1000};
    push @{$index{lc $_}}, $id for @title;
}
print "done\n";
close STDOUT;
sleep;' </tmp/words >/tmp/indexed &
grep -q 'done' /tmp/indexed

#!/bin/sh
# Comes before each guest's script. Lists the words of Perl's library, each as often as it occurs.
find /usr/share/perl/ -name '*.pm' -exec cat {} + | tr -cs 'A-Za-z' '\n' | grep '...' |
    head -n 100000 >/tmp/words

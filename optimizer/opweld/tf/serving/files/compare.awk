# Compares two answers, each given as JSON tokens, one a line. Outputs may come in any order, and
# the second answer may have more of them. Prints the first difference, and then fails.

FNR == 1 { side++ }
$0 == "{" || $0 == "}" { next }
# The token before a colon was no value, but the name of those that follow.
$0 == ":" { count[side, name]--; name = previous; if (side == 1) names[name]; next }
{ value[side, name, ++count[side, name]] = previous = $0 }

function magnitude(x) { return x < 0 ? -x : x }

function agree(want, got) {
    if (want "" == got "") return 1
    # Only what was written as a float may be rounded differently.
    if (want !~ /^-?[0-9]+[.e]/ || got !~ /^-?[0-9]/) return 0
    return magnitude(want - got) <= atol + rtol * magnitude(want + 0)
}

END {
    for (name in names) {
        if (count[1, name] && count[1, name] != count[2, name]) {
            print name " is missing, or has another shape"
            exit 1
        }
        for (i = 1; i <= count[1, name]; i++) {
            if (agree(value[1, name, i], value[2, name, i])) continue
            print name " has " value[2, name, i] " instead of " value[1, name, i]
            exit 1
        }
    }
}

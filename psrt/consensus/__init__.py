"""The scheduler's log, and its succession by a server: leader, candidate and follower, as state machines.

Why it is safe:

1. **One leader for each term.** A member votes once in a term, and from then on ignores earlier leaders. A candidate
   needs a majority of every electorate that may be in force, and two majorities of one electorate overlap.
2. **A deposed leader decides nothing final.** A verdict of death, a change of members and the job's end wait until the
   voters that have not acknowledged the leader are too few to have elected another.
3. **No answer is contradicted.** An answer leaves only once the entries that led to it are with every standby, or
   travel with it. A vote carries the voter's entries, and the winner takes the longest log of the latest term. A
   member that has not voted, or has seen more than that log explains, is expelled.
4. **Each message counts once.** Both sides number their messages, keep them until they are stable, and after an
   election send what the other lacks. The same entries give the same state, since each carries its time.

A job with no standby, or without a majority, ends with an error.
"""
